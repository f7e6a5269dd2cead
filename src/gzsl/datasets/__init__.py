"""Datasets: their schema, readers, splits and feature shards."""
