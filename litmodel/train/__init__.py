"""One training loop for every method. Nothing in this package is public."""
