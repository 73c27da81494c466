"""Audit whether text deleted from a language model's cache is gone, and erase it exactly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vestige.errors import LeftoverWarning, VestigeError

if TYPE_CHECKING:
    from vestige.api import audit
    from vestige.auditing.run import Result
    from vestige.backends.transformers.diff import diff
    from vestige.context.context import Context
    from vestige.context.handle import Handle, Receipt
    from vestige.engine.request import Request
    from vestige.fuzzing.api import FuzzResult, fuzz

__version__ = "0.1.0"
__all__ = [
    "Context",
    "FuzzResult",
    "Handle",
    "LeftoverWarning",
    "Receipt",
    "Request",
    "Result",
    "VestigeError",
    "audit",
    "diff",
    "fuzz",
]

_HOMES = {
    "audit": "api",
    "diff": "backends.transformers.diff",
    "Result": "auditing.run",
    "Request": "engine.request",
    "Context": "context.context",
    **dict.fromkeys(("Handle", "Receipt"), "context.handle"),
    **dict.fromkeys(("fuzz", "FuzzResult"), "fuzzing.api"),
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that commands that need no model never load torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'vestige' has no attribute {name!r}")
    return getattr(import_module(f"vestige.{_HOMES[name]}"), name)
