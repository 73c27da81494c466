"""Audits a live server from outside."""

from vestige.core.backend import BackendEntry

BACKENDS = [BackendEntry("http", "a live server; --server chooses it", f"{__name__}.backend:HttpBackend", 3)]
