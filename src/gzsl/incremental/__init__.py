"""Incremental edits of a trained model: classes, labelled images and unlabelled images."""
