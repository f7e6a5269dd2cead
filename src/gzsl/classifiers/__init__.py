"""The linear head and the closed-form Gaussian classifier."""
