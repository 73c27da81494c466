"""Messages in the OpenAI form: checking them, and visiting the text that they hold."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from vestige.context.compose import require_unicode
from vestige.core.conversation import Message, as_json, as_mapping, repeats_a_key, strings_in, with_arguments
from vestige.errors import VestigeError

Tools = list[dict[str, Any]]

_STRUCTURE = ("role", "type", "id", "tool_call_id", "index")
_SCHEMA_DATA = ("default", "const", "enum", "example", "examples")
_SCHEMA_NAMES = ("properties", "patternProperties", "$defs", "definitions")
_READING_ORDER = ("reasoning_content", "reasoning", "thinking", "content", "tool_calls")
_VOCABULARY = {
    *_STRUCTURE,
    *_SCHEMA_DATA,
    *_SCHEMA_NAMES,
    *("system", "developer", "user", "assistant", "tool", "tools"),
    *("function", "name", "arguments", "text", "description", "parameters", "required", "items"),
    *("object", "array", "string", "number", "integer", "boolean", "null"),
}
"""The format's own words."""


class Text(NamedTuple):
    """One string or number of a message."""

    text: str
    field: str
    """The message's key that it lies under."""
    is_name: bool = False
    """Whether it names a function or an argument."""


def _copied(value: Any, what: str) -> Any:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise VestigeError(f"{what} must be plain JSON data: {error}") from None
    require_unicode(text)
    return json.loads(text)


def _fault(message: Any) -> str | None:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str) or not message["role"]:
        return "must be a dict with a role"
    content, calls = message.get("content"), message.get("tool_calls") or []
    if isinstance(content, list):
        if not all(isinstance(block, dict) and isinstance(block.get("text"), str) for block in content):
            return "has content that is not text"
    elif not isinstance(content, str | None):
        return f"has content of type {type(content).__name__}: give text, or a list of text blocks"
    if not isinstance(calls, list) or not all(
        isinstance(call, dict) and isinstance(call.get("function", {}), dict) for call in calls
    ):
        return "has tool_calls that are not a list of dicts, each with a function"
    return None


def checked_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """A copy, so that the caller's later changes do not reach the context."""
    if not isinstance(messages, list | tuple):
        raise VestigeError(f"expected a list of messages, not {type(messages).__name__}")
    copied: list[Message] = _copied(messages, "the messages")
    for index, message in enumerate(copied):
        if fault := _fault(message):
            raise VestigeError(f"messages[{index}] {fault}")
    return copied


def checked_tools(tools: Sequence[Any]) -> Tools:
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) or callable(tool) for tool in tools):
        raise VestigeError("tools must be a list of JSON schemas or of functions")
    copied: Tools = _copied(list(map(as_schema, tools)), "the tools")
    return copied


def tools_message(tools: Tools) -> Message:
    """The tools as a message, so that their texts are visited like any other's."""
    return {"role": "tools", "tools": tools}


def _visit(
    value: Any, change: Callable[[str, bool], str], *, is_data: bool = False, is_name: bool = False, named: bool = False
) -> Any:
    """In data, such as a call's arguments or a schema's example, keys are text too. So are those of a `named` dict."""
    if isinstance(value, str):
        return change(value, is_name)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value if (new := change(str(value), False)) == str(value) else new
    if isinstance(value, list):
        return [_visit(one, change, is_data=is_data) for one in value]
    if not isinstance(value, dict):
        return value

    visited: dict[str, Any] = {}
    for key, one in value.items():
        if is_data or named:
            name = change(key, True)
            while name != key and (name in visited or name in value):
                name += "_"
            visited[name] = _visit(one, change, is_data=is_data)
        elif key == "arguments":
            old = one if repeats_a_key(one) else as_mapping(one)
            new = _visit(old, change, is_data=True)
            visited[key] = one if new == old else as_json(new) if isinstance(one, str) else new
        elif key in _STRUCTURE and not isinstance(one, dict):
            visited[key] = one
        else:
            visited[key] = _visit(
                one, change, is_data=key in _SCHEMA_DATA, is_name=key == "name", named=key in _SCHEMA_NAMES
            )
    return visited


def map_texts(message: Message, change: Callable[[Text], str]) -> Message:
    """A copy with each text changed, in the order that the model reads them. Roles, types and ids are not text."""
    changed = dict(message)
    for field in dict.fromkeys((*_READING_ORDER, *message)):
        if field in message and field not in _STRUCTURE:

            def in_field(text: str, is_name: bool, field: str = field) -> str:
                return change(Text(text, field, is_name))

            changed[field] = _visit(message[field], in_field, is_name=field == "name")
    return changed


def texts_of(message: Message) -> list[Text]:
    found: list[Text] = []

    def note(text: Text) -> str:
        found.append(text)
        return text.text

    map_texts(message, note)
    return found


def values_of(message: Message) -> list[str]:
    """Its texts, without the names of functions and arguments."""
    return [one.text for one in texts_of(message) if not one.is_name]


def fixed_texts(message: Message) -> list[Text]:
    """What edits leave alone, such as the ids that tie a result to its call. Some templates show them to the model."""
    blank = with_arguments(map_texts(message, lambda _: ""), lambda _: None)
    return [
        Text(text, field)
        for field, value in blank.items()
        for text in strings_in(value if isinstance(value, str | list | dict) else str(value or ""))
        if text.strip("_") and text not in _VOCABULARY
    ]


def with_texts(message: Message, texts: Sequence[str]) -> Message:
    """`texts` take the places of those of `texts_of`."""
    remaining = iter(texts)
    return map_texts(message, lambda _: next(remaining))


def reply_message(text: str) -> Message:
    """With the reasoning apart from the content, which is how chat templates take it."""
    if not text.lstrip().startswith("<think>"):
        return {"role": "assistant", "content": text}
    reasoning, _, content = text.lstrip().removeprefix("<think>").partition("</think>")
    message = {"role": "assistant", "content": content.lstrip("\n")}
    return message | {"reasoning_content": reasoning.strip("\n")} if reasoning.strip() else message


def as_schema(tool: Any) -> Any:
    """A Python function's JSON schema, from its type hints and docstring. Anything else is left as it is."""
    try:
        return get_json_schema(tool) if callable(tool) else tool
    except Exception as error:  # transformers has a kind of its own for each fault in a docstring.
        raise VestigeError(f"cannot describe the tool {getattr(tool, '__name__', tool)}: {error}") from error
