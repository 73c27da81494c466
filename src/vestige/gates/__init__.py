"""Checks of the engine against stock transformers, on the loaded model, before any data."""
