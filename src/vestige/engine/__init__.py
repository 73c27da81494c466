"""Runs a transformers model on state that can be forked, stacked and operated on."""
