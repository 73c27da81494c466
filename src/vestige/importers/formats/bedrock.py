"""Amazon Bedrock's Converse API."""

from collections.abc import Iterator

from vestige.importers.formats import openai
from vestige.importers.parts import Block, BlockReader, Part, Result


def _result(block: Block) -> Iterator[Part]:
    result = block.inner("toolResult")
    yield Result(result.text("toolUseId"), "", result.parts("content"))


def _document(block: Block) -> Iterator[Part]:
    document = block.inner("document")
    yield from document.parts("name")
    yield from document.parts("context")
    source = document.inner("source")
    yield from source.parts("text", "content")
    yield from source.media("file", document.text("format"))


def _media(kind: str) -> BlockReader:
    return lambda block: block.inner(kind).media(kind)


BLOCKS: dict[str, BlockReader] = {
    "toolUse": lambda block: openai.call(block.inner("toolUse")),
    "toolResult": _result,
    "json": lambda block: block.data("json"),
    "reasoningContent": lambda block: block.inner("reasoningContent").reasoning("reasoningText"),
    "guardContent": lambda block: block.parts("guardContent"),
    "citationsContent": lambda block: block.inner("citationsContent").parts("content"),
    "cachePoint": lambda block: (),
    "document": _document,
    **{kind: _media(kind) for kind in ("image", "video", "audio")},
}
