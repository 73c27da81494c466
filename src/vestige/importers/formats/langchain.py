"""LangChain's messages: as `model_dump`, `messages_to_dict` and `dumpd` write them."""

from collections.abc import Iterator
from typing import Any

from vestige.importers.formats import openai
from vestige.importers.parts import Block, BlockReader, Call, Part, Result


def unwrapped(message: dict[str, Any]) -> dict[str, Any]:
    """The message's own fields, with its class as `type`."""
    if message.get("type") == "constructor" and isinstance(message.get("kwargs"), dict):
        path, others = (
            message.get("id"),
            {key: one for key, one in message.items() if key not in ("kwargs", "lc", "id")},
        )
        name = str(path[-1]) if isinstance(path, list) and path else ""
        return others | {"type": name} | dict(message["kwargs"])
    if message.keys() == {"type", "data"} and isinstance(message["data"], dict):
        return {"type": message["type"]} | message["data"]
    return message


def beside_content(message: Block) -> Iterator[Part]:
    yield from message.parts("invalid_tool_calls")
    if message.peek("additional_kwargs"):
        provider = message.inner("additional_kwargs")
        yield from openai.beside_content(provider)
        yield from openai.calls(provider, "tool_calls", "function_call")


def _server_call(block: Block) -> Iterator[Part]:
    """OpenTelemetry has the same type, with the arguments under the type's name."""
    yield Call(block.text("id"), block.text("name") or "tool", block.take("args", "server_tool_call"))


def _server_result(block: Block) -> Iterator[Part]:
    yield Result(block.text("tool_call_id"), "", block.data("output"))


def _plain_text(block: Block) -> Iterator[Part]:
    yield from block.parts("text")
    yield from block.media("file", "text/plain")


BLOCKS: dict[str, BlockReader] = {
    "server_tool_call": _server_call,
    "server_tool_result": _server_result,
    "text-plain": _plain_text,
    "non_standard": lambda block: block.parts("value"),
}
