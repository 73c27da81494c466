"""Kinds of secret. Each module that defines `PAYLOADS` is found by the registry."""
