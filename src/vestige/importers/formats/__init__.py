"""One small reader for each format of a chat. Logs mix them, so any format's block is read in any message."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from vestige.importers.formats import anthropic, bedrock, chatgpt, gemini, langchain, openai, otel, responses, vercel
from vestige.importers.metadata import plain_key
from vestige.importers.parts import Block, BlockReader, RawChat
from vestige.importers.records import DECODER

_BY_TYPE = {
    name: reader
    for module in (openai, anthropic, responses, otel, langchain, vercel, chatgpt)
    for name, reader in module.BLOCKS.items()
}
_BY_KEY = {plain_key(name): reader for module in (gemini, bedrock) for name, reader in module.BLOCKS.items()}
"""These formats give a block no `type`, but one key that says what it is."""
_SYSTEM = ("system", "systemprompt", "systeminstruction", "instructions", "instruction")
_REPLIES_AS_TEXT = ("output", "response", "completion")
_REPLIES = ("choices", "candidates", *_REPLIES_AS_TEXT)
_HOLD_JSON = ("input", "contents", "mapping")
_JSON_START = re.compile(r'\s*(\[\s*\{\s*"(role|type|parts|content|id)"|\{\s*"[^"]*":\s*\{)')


def reader_of(block: Block) -> BlockReader | None:
    """None for a block of no known kind."""
    if not block.kind:
        return next((reader for key in block.left if (reader := _BY_KEY.get(plain_key(key)))), None)
    return (
        _BY_TYPE.get(block.kind.lower())
        or anthropic.tool_reader(block)
        or responses.tool_reader(block)
        or vercel.tool_reader(block)
        or (openai.text if isinstance(block.peek("text"), str) else None)
    )


def reads(column: str) -> bool:
    """Whether a table's column holds a chat in one of these formats."""
    return column.strip() in (*_HOLD_JSON, otel.INPUT)


def sources(record: dict[str, Any]) -> Iterable[RawChat] | None:
    """The chats in a record that has no `messages`. None if it is in none of these formats."""
    for key in record.keys() & _HOLD_JSON:
        if isinstance(record[key], str) and _JSON_START.match(record[key]):
            with suppress(ValueError):
                record = record | {key: DECODER.decode(record[key])}
    if chatgpt.is_export(record):
        return chatgpt.sources(record)
    if (spans := otel.sources(record)) or not (source := gemini.source(record) or responses.source(record)):
        return spans
    return [source]


def take_replies(columns: dict[str, Any]) -> list[Any]:
    """The messages that a log has beside its request, or under `response`."""
    replies: list[Any] = []
    for key in [key for key in _REPLIES if key in columns]:
        if key in _REPLIES_AS_TEXT and isinstance(columns[key], str):
            response = {"role": "assistant", "content": columns[key]}
        else:
            response = columns[key] if key in ("response", "completion") else {key: columns[key]}
        if isinstance(response, dict) and isinstance(response.get("message"), dict):  # Ollama and Cohere
            response = response["message"]
        if isinstance(response, dict):
            response = response["body"] if isinstance(response.get("body"), dict) else response
            is_message = response.get("role") == "assistant"  # Anthropic's response is one.
            own = (
                [response]
                if is_message
                else [one for api in (openai, responses, gemini) for one in api.replies(response)]
            )
            replies += own
            if own:
                del columns[key]
    return replies


def with_usual_names(columns: dict[str, Any]) -> dict[str, Any]:
    """With each API's system prompt as `system`, and its tools as `tools`."""
    own = {key: value for key, value in columns.items() if plain_key(key) not in _SYSTEM}
    if prompts := [value for key, value in columns.items() if key not in own and value]:
        own["system"] = prompts[0] if len(prompts) == 1 else prompts
    if isinstance(config := own.get("toolConfig"), dict) and "tools" in config and "tools" not in own:
        own["tools"] = own.pop("toolConfig")["tools"]
    return own
