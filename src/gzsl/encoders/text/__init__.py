"""Text embeddings of class names and sentences."""
