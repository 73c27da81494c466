"""Exact erasure by checkpoint and replay."""
