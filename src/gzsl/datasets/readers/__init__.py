"""Readers of image directories, label tables and precomputed features."""
