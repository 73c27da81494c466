"""Tools as `apply_chat_template` takes them."""

from typing import Any

from transformers.utils import get_json_schema

from vestige.errors import VestigeError


def as_schema(tool: Any) -> Any:
    """A Python function's JSON schema, from its type hints and docstring. Anything else is left as it is."""
    try:
        return get_json_schema(tool) if callable(tool) else tool
    except Exception as error:  # transformers has a kind of its own for each fault in a docstring.
        raise VestigeError(f"cannot describe the tool {getattr(tool, '__name__', tool)}: {error}") from error
