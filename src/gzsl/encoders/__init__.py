"""Image encoders, feature extraction and the feature cache."""
