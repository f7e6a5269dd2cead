"""Prediction, out-of-distribution detection, explanations and export."""
