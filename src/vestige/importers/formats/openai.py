"""OpenAI's Chat Completions, with the fields for reasoning that OpenRouter and LiteLLM add."""

from collections.abc import Iterator
from typing import Any

from vestige.core.conversation import as_mapping
from vestige.importers.parts import Block, BlockReader, Call, Part, Result, media


def text(block: Block) -> list[Part]:
    """Each format has its own name for the field."""
    return (
        block.reasoning("text") if block.take("thought") is True else block.parts("text", "content", "value", "parts")
    )


def reasoning(block: Block) -> list[Part]:
    block.pass_over("format", noted_as="metadata")
    return block.reasoning("summary", "thinking", "reasoning", "text", "content")


def encrypted_reasoning(block: Block) -> list[Part]:
    if (data := block.take("data")) is not None:
        block.parser.pass_over("encrypted reasoning", {"data": data})
    block.pass_over("format", noted_as="metadata")
    return []


def arguments(call: Block) -> Any:
    """A custom tool takes free text, and chat templates take only named arguments."""
    if isinstance(given := call.peek("input"), str) and not isinstance(as_mapping(given), dict):
        return {"input": call.take("input")}
    return call.take("arguments", "args", "input", "parameters")


def call(block: Block) -> Iterator[Part]:
    """A tool call, under the names that any of the formats has for its fields."""
    call_id = block.text("call_id", "tool_call_id", "tool_use_id", "id")
    holder = next((name for name in ("function", "custom") if isinstance(block.peek(name), dict)), None)
    own = block.inner(holder) if holder else block
    if not isinstance(name := own.take("name", "tool_name"), str) or not name:
        raise ValueError("a tool call has no name")
    yield Call(call_id, str(name), arguments(own))
    # Gemini CLI, and the Vercel AI SDK before version 5, keep the result beside the call.
    if (result := block.take("result")) is not None:
        parts = block.parser.parts(result)
        yield from parts if parts and isinstance(parts[0], Result) else [Result(call_id, str(name), parts)]


def calls(block: Block, *names: str) -> Iterator[Part]:
    for name in names:
        given = block.take(name) or []
        for one in given if isinstance(given, list) else [given]:
            if not isinstance(one, dict):
                raise ValueError("a tool call is not an object")
            yield from block.parser.read(one, call)


def beside_content(message: Block) -> Iterator[Part]:
    """The fields of a message that hold its reasoning, its refusal and the words of a spoken reply."""
    yield from message.reasoning(
        "reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks", "reasoning_items"
    )
    yield from message.parts("refusal")
    if isinstance(message.peek("audio"), dict):
        audio = message.inner("audio")
        audio.pass_over("expires_at")
        yield from audio.parts("transcript")
        yield from audio.media("audio")
    message.pass_over("images", noted_as="image")


def replies(response: dict[str, Any]) -> list[Any]:
    choices = response.get("choices")
    if not isinstance(choices, list):
        return []
    given = [one for one in choices if isinstance(one, dict) and one.keys() & {"message", "text"}]
    return [one.get("message") or {"role": "assistant", "content": one.get("text") or ""} for one in given]


BLOCKS: dict[str, BlockReader] = {
    "text": text,
    "refusal": lambda block: block.parts("refusal"),
    **dict.fromkeys(("reasoning", "reasoning.text", "reasoning.summary"), reasoning),
    "reasoning.encrypted": encrypted_reasoning,
    **dict.fromkeys(("image", "image_url"), media("image")),
    **dict.fromkeys(("audio", "input_audio", "audio_url"), media("audio")),
    **dict.fromkeys(("video", "video_url"), media("video")),
    "file": media("file"),
}
