"""Cache managers in stock transformers, right and wrong, for a model with attention and linear layers."""
