"""The `Model` class, with its training, serialization and evaluation."""
