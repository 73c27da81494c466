"""Runs a transformers model in this process. No other package imports its model and cache classes."""

from vestige.core.backend import BackendEntry

BACKENDS = [
    BackendEntry(
        "transformers",
        "a transformers model in this process",
        f"{__name__}.engine:TransformersEngine",
        order=1,
        runner=f"{__name__}.batched.runner:BatchedRunner",
    )
]
