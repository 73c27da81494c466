"""The one model of a message that every format is read onto: text, reasoning, tool calls and their results.

A reader takes the fields that it knows out of a `Block`. What it leaves is kept as text, unless it is metadata.
"""

import binascii
import json
import re
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from vestige.importers.metadata import is_binary, metadata_name, plain_key
from vestige.importers.records import Number

_TEXT_TYPE = re.compile(r"text/.*|.*[/+](json|xml|yaml|csv)(;.*)?|txt|md|csv|html")
_DATA_URL = re.compile(r"data:([^,]*?)(;base64)?,(.*)", re.DOTALL)
_MEDIA_TYPES = ("media_type", "mime_type", "content_type", "format")
_MEDIA_CONTENT = ("data", "bytes", "base64", "blob", "file_data", "url")
_MEDIA_PLACES = ("uri", "file_uri", "file_url", "file_id", "filename", "display_name", "asset_pointer", "s3_location")
_MEDIA_HOLDERS = ("source", "image_url", "image", "input_audio", "audio_url", "video_url", "file")
_SHORTEST_NUMBER_KEPT = 4
"""In a field that we do not know, a shorter number is a count or a score."""


class Text(NamedTuple):
    text: str


class Reasoning(NamedTuple):
    text: str


class Call(NamedTuple):
    id: str
    name: str
    arguments: Any


class Result(NamedTuple):
    call_id: str
    name: str
    content: "list[Part]"


Part = Text | Reasoning | Call | Result
BlockReader = Callable[["Block"], Iterable[Part]]


@dataclass
class RawChat:
    """A chat as a format's reader found it in a record. Its messages are still in the format's own shape."""

    messages: list[Any]
    columns: dict[str, Any] = field(default_factory=dict)
    """The rest of the record, such as `id`, `system` and `tools`."""
    places: list[str] = field(default_factory=list)
    """Where each message stands, if its number does not say that."""
    raw: list[tuple[str, Any]] = field(default_factory=list)
    """The messages as the file has them, each with its place, if `messages` are only a part of that."""
    unread: str = ""
    """What a note calls the rest of `raw`."""
    splits_replies: bool = False
    """Whether the format writes a reply's reasoning, text and calls as messages of their own."""
    within: str = ""
    """Which chat it is, in a record that has several: such as "branch 2"."""


class PassedOver(NamedTuple):
    place: str
    name: str
    """Our own word for it. A key in the file may be a customer's text."""
    value: Any


def as_text(value: Any) -> str:
    """Text as it is, and other values laid out as JSON. There are no escapes, which would hide text from a pattern."""

    def written(one: Any) -> str:
        if isinstance(one, dict):
            return "{" + ", ".join(f'"{key}": {written(inner)}' for key, inner in one.items()) + "}"
        if isinstance(one, list):
            return "[" + ", ".join(map(written, one)) + "]"
        return str(one) if isinstance(one, Number) else f'"{one}"' if isinstance(one, str) else json.dumps(one)

    return "" if value is None else str(value) if isinstance(value, str) else written(value)


def has_text(value: Any) -> bool:
    if isinstance(value, Number):
        return value.isdigit() and len(value) >= _SHORTEST_NUMBER_KEPT
    if isinstance(value, dict):
        return any(has_text(one) or not key.isidentifier() for key, one in value.items())
    return any(map(has_text, value)) if isinstance(value, list) else isinstance(value, str) and bool(value.strip())


def _text_of_file(content: Any, media_type: str) -> str | None:
    """None unless it is a text file that is given in place, as it is or in base64."""
    if not isinstance(content, str):
        return None
    if url := _DATA_URL.fullmatch(content):
        media_type, content = url[1] or "text/plain", url[3] if url[2] else unquote(url[3])
    if not _TEXT_TYPE.fullmatch(media_type.lower()) or re.fullmatch(r"\w+://\S+", content):
        return None
    with suppress(binascii.Error, ValueError):
        return b64decode(content, validate=True).decode()
    return str(content)


@lru_cache(maxsize=4096)
def _plain_keys(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(plain_key, names))


class Block:
    """A JSON object of a message. A field is found by its name in any letter case, with or without underscores."""

    def __init__(self, given: dict[str, Any], parser: "BlockParser") -> None:
        self.parser = parser
        self.left = {key: value for key, value in given.items() if value is not None}
        """The fields that no reader has taken."""
        self._keys = dict(zip(_plain_keys(tuple(self.left)), self.left, strict=True))
        self._inner: list[Block] = []
        kind = self.peek("type") or self.peek("content_type")
        self.kind = kind if isinstance(kind, str) else ""

    def peek(self, name: str) -> Any:
        return self.left.get(self._keys.get(plain_key(name), ""))

    def take(self, *names: str) -> Any:
        """The first of these fields that it has."""
        for name in _plain_keys(names):
            if (key := self._keys.pop(name, None)) is not None:
                return self.left.pop(key)
        return None

    def text(self, *names: str) -> str:
        return as_text(self.take(*names))

    def parts(self, *names: str) -> list[Part]:
        """A field that holds text, a block or a list of blocks."""
        return self.parser.parts(self.take(*names))

    def reasoning(self, *names: str) -> list[Part]:
        """The text of all these fields, as reasoning."""
        parts = [part for name in names for part in self.parts(name)]
        return [Reasoning(part.text) if isinstance(part, Text) else part for part in parts]

    def data(self, *names: str) -> list[Part]:
        """A field that holds a tool's own data, in which no key means anything to us."""
        return [Text(self.text(*names))]

    def inner(self, *names: str) -> "Block":
        """A field that holds an object. What is left of it counts as left of this block."""
        value = self.take(*names)
        block = Block(value if isinstance(value, dict) else {names[0]: value}, self.parser)
        self._inner.append(block)
        return block

    def pass_over(self, *names: str, noted_as: str = "") -> None:
        for name in names:
            if (value := self.take(name)) not in (None, "", [], {}):
                self.parser.pass_over(noted_as or name, {name: value})

    def media(self, kind: str, media_type: str = "") -> Iterator[Part]:
        """Passes over an image, a sound or a file, unless that is a text file."""
        media_type = " ".join(filter(None, map(self.text, _MEDIA_TYPES))) or media_type
        for name in (*_MEDIA_CONTENT, *_MEDIA_HOLDERS):
            if isinstance(content := self.peek(name), dict):
                holder = self.inner(name)
                holder.take("type")
                yield from holder.media(kind, media_type)
            elif (text := _text_of_file(content, media_type)) is not None:
                self.take(name)
                yield Text(text)
            else:
                self.pass_over(name, noted_as=kind)
        self.pass_over(*_MEDIA_PLACES, noted_as=kind)

    def rest(self) -> Iterator[Text]:
        for key, value in self.left.items():
            if (name := metadata_name(key, value)) or not has_text({key: value}):
                self.parser.pass_over(name or "flags and small numbers", {key: value} if value else "")
            elif kept := self.parser.without_binary({key: value}):
                yield Text(f"{key}: {as_text(kept[key])}")
        for block in self._inner:
            yield from block.rest()


class BlockParser:
    """Reads one chat's blocks, and keeps account of what is passed over."""

    def __init__(self, reader_of: Callable[[Block], BlockReader | None]) -> None:
        self.reader_of = reader_of
        self.place = ""
        self.passed_over: list[PassedOver] = []

    def pass_over(self, name: str, value: Any) -> None:
        if value not in ("", [], {}):
            self.passed_over.append(PassedOver(self.place, name, value))

    def without_binary(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.without_binary, value))
        if not isinstance(value, dict):
            return value
        kept = {}
        for key, one in value.items():
            if is_binary(key, one):
                self.pass_over("binary data", {key: one})
            else:
                kept[key] = self.without_binary(one)
        return kept

    def read(self, given: dict[str, Any], reader: BlockReader | None = None) -> list[Part]:
        block = Block(given, self)
        if not (reader := reader or self.reader_of(block)):
            return [Text(as_text(self.without_binary(given)))] if block.left else []
        block.take("type", "content_type")
        parts = list(reader(block))
        (parts[-1].content if parts and isinstance(parts[-1], Result) else parts).extend(block.rest())
        return parts

    def parts(self, content: Any) -> list[Part]:
        if isinstance(content, list):
            return [part for one in content for part in self.parts(one)]
        return [] if content is None else self.read(content) if isinstance(content, dict) else [Text(as_text(content))]


def media(kind: str) -> BlockReader:
    return lambda block: block.media(kind)
