"""Checks on the settings of a server audit. A study is stored, so none of them may hold a credential."""

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

KINDS = ("auto", "llama", "vllm", "sglang", "chat")
KEY_VARIABLE = "VESTIGE_API_KEY"

_SERVER_ONLY = ("server_kind", "scenario", "request_fields", "opening", "slot_dir", "dedicated", "server_timeout")
_LOCAL_ONLY = (
    *(
        "backend",
        "redaction",
        "scrubber",
        "relay",
        "receiver",
        "arms",
        "rules",
        "dtype",
        "device",
        "device_map",
        "revision",
        "gates_in_float32",
    ),
    *("batch_size", "workers", "ray", "max_context", "shape", "max_drift"),
)
_CREDENTIAL = re.compile(r"api.?key|authorization|password|secret|(access|auth|bearer).?token", re.IGNORECASE)


def address(url: object) -> str:
    """The server's root. No message repeats the address."""
    text = str(url).strip()
    if re.search(r"[@?#]", text):
        raise ValueError(f"the address may hold no user, password or query. Put the key in {KEY_VARIABLE}")
    try:
        parts = urlsplit(text)
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or not text.isprintable() or " " in text:
        raise ValueError("give an address such as http://127.0.0.1:8080")
    return re.sub(r"/v1(/chat/completions|/completions)?$", "", text.rstrip("/"))


def _pair(text: object) -> tuple[str, Any]:
    key, equals, value = str(text).partition("=")
    if not equals or not key.strip():
        raise ValueError("write KEY=JSON, such as n_cache_reuse=16")
    try:
        return key.strip(), json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"the value of {key!r} is not JSON. Text needs double quotes") from None


def request_fields(given: object) -> dict[str, Any]:
    """From a table, or from `KEY=JSON` texts."""
    listed = given if isinstance(given, list | tuple) else [given]
    fields = dict(given) if isinstance(given, Mapping) else dict(map(_pair, listed))
    if name := next((name for name in fields if _CREDENTIAL.search(str(name))), None):
        raise ValueError(f"{name!r} would be stored with the run. Put the key in {KEY_VARIABLE}")
    try:
        json.dumps(fields, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError("a value is not JSON") from None
    return fields


def require_consistent(chosen: Mapping[str, Any]) -> None:
    """`chosen` are the settings that are not at their defaults. One that would be ignored is refused."""
    if "server" not in chosen:
        if name := next(filter(chosen.__contains__, _SERVER_ONLY), None):
            raise ValueError(f"{name} needs a server")
    elif name := next(filter(chosen.__contains__, _LOCAL_ONLY), None):
        raise ValueError(f"{name} does not apply to a server")
