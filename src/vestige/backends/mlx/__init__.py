"""Runs an mlx-lm model in this process."""
