"""Accuracy metrics and their bootstrap intervals."""
