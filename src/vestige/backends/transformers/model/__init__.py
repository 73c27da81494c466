"""Loading a transformers model, and the inside of its cache."""
