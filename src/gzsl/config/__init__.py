"""The types, ranges and defaults of params.yaml, one module for each section."""
