"""The Vercel AI SDK: the messages that go to a model, and those that its user interface stores."""

from collections.abc import Iterator

from vestige.importers.formats import openai
from vestige.importers.parts import Block, BlockReader, Call, Part, Result, media


def _result(block: Block) -> Iterator[Part]:
    call_id, name, output = block.text("toolCallId"), block.text("toolName"), block.peek("output")
    if not (isinstance(output, dict) and {"type", "value"} <= output.keys()):
        yield Result(call_id, name, block.data("output", "result"))
        return
    typed = block.inner("output")
    yield Result(call_id, name, typed.parts("value") if typed.take("type") == "content" else typed.data("value"))


def _call_with_result(block: Block) -> Iterator[Part]:
    call_id, name = block.text("toolCallId"), block.text("toolName") or block.kind.removeprefix("tool-")
    yield Call(call_id, name, block.take("input", "rawInput"))
    if block.peek("output") is not None or block.peek("errorText"):
        yield Result(call_id, name, block.data("output", "errorText"))


def tool_reader(block: Block) -> BlockReader | None:
    """In the interface, a tool's part has the type `tool-NAME`."""
    is_tool = block.kind.startswith(("tool-", "dynamic-tool")) and not block.kind.startswith("tool-approval-")
    return _call_with_result if is_tool and block.peek("toolCallId") else None


BLOCKS: dict[str, BlockReader] = {
    **dict.fromkeys(("tool-call", "toolcall"), openai.call),
    "tool-result": _result,
    "tool-invocation": lambda block: openai.call(block.inner("toolInvocation")),
    "step-start": lambda block: (),
    "redacted-reasoning": openai.encrypted_reasoning,
    **dict.fromkeys(("media", "file-data", "file-url", "file-id"), media("file")),
    **dict.fromkeys(("image-data", "image-url", "image-file-id"), media("image")),
}
