"""Anthropic's Messages, with its server tools and MCP blocks, and the content of an MCP result."""

from collections.abc import Iterator

from vestige.importers.formats import openai
from vestige.importers.parts import Block, BlockReader, Part, Result


def _result(block: Block) -> Iterator[Part]:
    yield Result(block.text("tool_use_id", "tool_call_id"), "", block.parts("content"))


def _document(block: Block) -> Iterator[Part]:
    yield from block.parts("title")
    yield from block.parts("context")
    if not isinstance(given := block.peek("source"), dict) or given.get("type") not in ("text", "content"):
        yield from block.media("file")
        return
    source = block.inner("source")
    source.take("media_type")
    yield from source.parts("data", "content")


def _resource(block: Block) -> Iterator[Part]:
    resource = block.inner("resource")
    yield from resource.parts("text")
    yield from resource.media("file")


def tool_reader(block: Block) -> BlockReader | None:
    """Each server tool has types of its own, such as `mcp_tool_use` and `web_fetch_tool_result`."""
    return openai.call if block.kind.endswith("tool_use") else _result if block.kind.endswith("tool_result") else None


BLOCKS: dict[str, BlockReader] = {
    "thinking": openai.reasoning,
    "redacted_thinking": openai.encrypted_reasoning,
    "document": _document,
    "resource": _resource,
}
