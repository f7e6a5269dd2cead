"""Each encoder's classifier, and the weights that combine them with text similarity."""
