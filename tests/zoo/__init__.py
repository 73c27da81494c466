"""Redactions, right and wrong, that measure the release gate. `benchmarks/zoo.py` gives the score."""
