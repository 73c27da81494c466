"""The errors that vestige raises on purpose. The command line prints them and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches


class VestigeError(Exception):
    """Bad input, or a request that cannot be answered soundly. The message names the cause."""


class UnsupportedModelError(VestigeError):
    """The model keeps or reads its state in a way that vestige cannot follow."""


class RedactionError(VestigeError):
    """A user's redaction raised, or returned something that is not a cache."""


class OneSpanError(RedactionError):
    """A redaction that uses `request.span` was given several spans."""


class LeftoverWarning(UserWarning):
    """Erased text, or a distinctive part of it, remains elsewhere in a `Context`."""


def unknown(what: str, name: str, valid: Iterable[str]) -> str:
    """A message for a name that is not one of `valid`, with the nearest one."""
    names = list(valid)
    nearest = get_close_matches(name.lower(), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {what} {name!r}.{hint} Valid: {', '.join(names)}"
