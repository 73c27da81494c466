"""Faster forms of a few operations, for the engine's own calls. Users' code and the reference never see them."""
