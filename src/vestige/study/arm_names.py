"""The names of arms, their aliases, and how each is spelt in rows."""

import re
from pathlib import Path

from vestige.errors import unknown

CONTROLS = ("visible", "deleted")
PLAIN = (
    *CONTROLS,
    *("mask", "evict", "replay", "state-only", "kv-only", "unwritten", "mask@+1", "mask@-1"),
    *("conv-only", "recurrent-only", "later-kv", "sham"),
)
LETTERS = {
    "a": "visible",
    "c": "deleted",
    "b1": "mask",
    "b2": "evict",
    "x": "state-only",
    "y": "kv-only",
    "d": "unwritten",
    "b1@+1": "mask@+1",
    "b1@-1": "mask@-1",
}
_COUNT = r"[1-9]\d*%?"
_LAYERS = r"each|\d+(-\d+)?(\+\d+(-\d+)?)*"
FAMILIES = {
    "mask": ("K", _COUNT),
    "mask-top": ("K", _COUNT),
    "mask-layers": ("LAYERS", _LAYERS),
    "state-layers": ("LAYERS", _LAYERS),
    "blend": ("ALPHA", r"0(\.\d+)?|1(\.0+)?"),
}


def is_function(name: str) -> bool:
    """Whether `name` is FILE.py:FUNC or MODULE:FUNC."""
    source, _, function = name.rpartition(":")
    return bool(source) and function.isidentifier() and source.lower() not in FAMILIES


def canonical(name: str) -> str:
    if is_function(name.strip()):
        return name.strip()
    folded = re.sub(r"^b1_k", "mask:", name.strip().lower().replace("\u2212", "-")).replace("_", "-")
    family, _, argument = folded.partition(":")
    if family in FAMILIES and re.fullmatch(FAMILIES[family][1], argument):
        return f"blend:{float(argument):.10f}".rstrip("0").rstrip(".") if family == "blend" else folded
    if (folded := LETTERS.get(folded, folded)) in PLAIN:
        return folded
    patterns = [f"{family}:{argument}" for family, (argument, _) in FAMILIES.items()]
    raise ValueError(unknown("arm", name, [*PLAIN, *patterns, "FILE.py:FUNC", "MODULE:FUNC"]))


def row_name(name: str) -> str:
    """A file's folder is left out: it says nothing about the redaction, and runs are shared."""
    return Path(name).name if is_function(name) else name


def is_calibration(name: str) -> bool:
    return name.startswith("blend:")
