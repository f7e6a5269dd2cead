"""The feature generator and the embedding that is trained with it (CE-GZSL)."""
