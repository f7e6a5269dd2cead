"""Files, images, Parquet and the model hub."""
