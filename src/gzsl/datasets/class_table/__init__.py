"""Class names, descriptions and attributes."""
