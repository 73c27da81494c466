"""OpenTelemetry's GenAI conventions: messages of `parts`, in the attributes of spans, span events or log records."""

import re
from collections.abc import Iterator
from typing import Any

from vestige.importers.formats import openai
from vestige.importers.parts import Block, BlockReader, Part, RawChat, Result, media
from vestige.importers.records import DECODER, Number

INPUT, OUTPUT = "gen_ai.input.messages", "gen_ai.output.messages"
_SYSTEM = ("gen_ai.system_instructions", "gen_ai.system.instructions")
_ARGUMENTS, _RESULT = "gen_ai.tool.call.arguments", "gen_ai.tool.call.result"
_SIGNS = {INPUT, OUTPUT, "resourceSpans", "resource_spans", "resourceLogs", "resource_logs", "scopeSpans", "batches"}
_SPAN_IDS = {"spanId", "span_id", "spanID", "traceId", "trace_id", "traceID", "context"}
_OLDER = re.compile(r"gen_ai\.(prompt(?=\.\d|$)|completion|choice|\w+\.message\b)|llm\.(in|out)put_messages")


def _result(block: Block) -> Iterator[Part]:
    yield Result(block.text("id"), block.text("name"), block.data("response", "result", "server_tool_call_response"))


def _blob(block: Block) -> Iterator[Part]:
    return Block({"data": block.take("content"), "mime_type": block.take("mime_type")}, block.parser).media("file")


def _value(typed: Any) -> Any:
    """OTLP wraps each value in an object that names its type."""
    kind = next((key for key in typed if key.lower().endswith("value")), None) if isinstance(typed, dict) else None
    if kind is None:
        return typed or None
    value = typed[kind]
    if kind.startswith(("array", "kvlist")) and isinstance(value, dict):
        return (
            _attributes(value.get("values"))
            if kind.startswith("kvlist")
            else list(map(_value, value.get("values") or ()))
        )
    return Number(value) if kind.startswith("int") else value


def _attributes(given: Any) -> dict[str, Any]:
    if isinstance(given, list):
        return {str(one["key"]): _value(one.get("value")) for one in given if isinstance(one, dict) and "key" in one}
    return given if isinstance(given, dict) else {}


def _decoded(attributes: dict[str, Any], name: str) -> Any:
    """Where attributes cannot be structured, they are JSON text."""
    if not isinstance(value := attributes.get(name), str) or not re.match(r"\s*(\{\s*\"|\[\s*[{\]])", value):
        return value
    try:
        return DECODER.decode(value)
    except ValueError:
        raise ValueError(f"`{name}` is not whole JSON. A limit on the length of attributes may have cut it") from None


def _messages(given: Any, role: str) -> list[Any]:
    listed = [] if given is None else given if isinstance(given, list) else [given]
    return [one if isinstance(one, dict) and "role" in one else {"role": role, "content": one} for one in listed]


def _source(attributes: dict[str, Any]) -> RawChat | None:
    messages = _messages(_decoded(attributes, INPUT), "user") + _messages(_decoded(attributes, OUTPUT), "assistant")
    call = {"id": attributes.get("gen_ai.tool.call.id"), "name": attributes.get("gen_ai.tool.name") or "tool"}
    if _ARGUMENTS in attributes or _RESULT in attributes:
        messages.append({"role": "assistant", "tool_calls": [call | {"arguments": attributes.get(_ARGUMENTS)}]})
    if _RESULT in attributes:
        result = call | {"type": "tool_call_response", "response": attributes[_RESULT]}
        messages.append({"role": "tool", "parts": [result]})
    system = [{"role": "system", "parts": _decoded(attributes, name)} for name in _SYSTEM if attributes.get(name)]
    if not messages and not system:
        return None
    return RawChat(system + messages, {"tools": _decoded(attributes, "gen_ai.tool.definitions")})


def _holders(value: Any) -> Iterator[dict[str, Any]]:
    """Each object that may have attributes, at any depth of an export."""
    if isinstance(value, dict):
        yield value
    for one in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(one, list | dict) and not (isinstance(value, dict) and "key" in value):
            yield from _holders(one)


def sources(record: dict[str, Any]) -> list[RawChat] | None:
    """A chat for each span that has messages, which may be none. None if the record is not telemetry."""
    attributes = _attributes(record.get("attributes"))
    is_span = record.keys() & _SPAN_IDS and record.keys() & {"name", "attributes", "spans"}
    if not (is_span or _SIGNS & {*record, *attributes}):
        return None
    found, older = list[RawChat](), None
    for holder in _holders(record):
        listed = holder.get("attributes", holder.get("tags"))
        attributes = _attributes(listed) if isinstance(listed, list) else holder
        if source := _source(attributes):
            source.within = f"chat {len(found) + 1}" if found else ""
            found.append(source)
        elif not older:
            names = [*attributes, str(attributes.get("event.name")), str(holder.get("eventName", holder.get("name")))]
            older = next(filter(None, map(_OLDER.match, names)), None)
    if older:
        raise ValueError(
            "a span has its messages in an older convention, such as `gen_ai.prompt` or `gen_ai.user.message`. "
            f"Only `{INPUT}` is read"
        )
    return found


BLOCKS: dict[str, BlockReader] = {
    "tool_call": openai.call,
    **dict.fromkeys(("tool_call_response", "server_tool_call_response"), _result),
    "blob": _blob,
    "uri": media("file"),
}
