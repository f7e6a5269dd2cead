"""The pipeline: one module for each stage, and `runner`, which runs them in one process."""
