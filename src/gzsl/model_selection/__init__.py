"""Cross-validation folds and the hyperparameter search."""
