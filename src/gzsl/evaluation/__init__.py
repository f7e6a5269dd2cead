"""Nested cross-validation and the estimate of the test metrics."""
