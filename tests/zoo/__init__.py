"""Redactions, right and wrong, that measure the gate `--require erased`. `benchmarks/zoo.py` gives the score."""
