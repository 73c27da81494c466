"""A user's file as a stream of chats, each in the OpenAI shape and with its text as it stands in the file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vestige.core.conversation import Message
from vestige.errors import VestigeError
from vestige.files import explain
from vestige.importers import chats
from vestige.importers.columns import Columns
from vestige.importers.records import read_records
from vestige.store.item import Item


@dataclass(frozen=True)
class Chat:
    where: str
    """Such as "line 3", or "record 3" in a JSON array."""
    messages: list[Message]
    """A tool call's arguments are JSON text or a mapping, as in the file. Empty for an item written as a `span`."""
    tools: list[dict[str, Any]]
    fields: dict[str, Any]
    """The record's other keys of an item, such as `id`, `span`, or `text` and its `labels`."""


@contextmanager
def errors_at(path: Path, where: str) -> Iterator[None]:
    """Errors name their place. None carries its cause along, which may hold the record's text."""
    try:
        yield
    except ValidationError as error:
        raise VestigeError(f"{path.name}, {where}: {explain(error, Item)}") from None
    except UnicodeEncodeError:
        raise VestigeError(f"{path.name}, {where}: the text is not valid Unicode") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise VestigeError(f"{path.name}, {where}: {error}") from None


class ChatStream:
    """Holds one record at a time. `renamed` maps an item's keys to the file's own columns."""

    def __init__(self, path: Path, renamed: Mapping[str, str] | None = None) -> None:
        self.path, self._columns, self._reader = path, Columns(renamed or {}), chats.ChatReader()

    def _chat(self, where: str, record: Any) -> Chat:
        fields = self._columns.read(record)
        given, system, tools = (fields.pop(key, None) for key in ("messages", "system", "tools"))
        if given is None and "span" not in fields:
            if "text" not in fields:
                raise ValueError("it has no `messages`, `span` or `text`. Name your columns with --field KEY=COLUMN")
            given = [{"role": "user", "content": fields["text"]}]
        messages = [] if given is None else self._reader.messages(given, system)
        return Chat(where, messages, chats.tools(tools) if tools else [], fields)

    def __iter__(self) -> Iterator[Chat]:
        for where, record in read_records(self.path, lambda column: self._columns.key_of(column) is not None):
            with errors_at(self.path, where):
                chat = self._chat(where, record)
            yield chat
        if self._columns.unused:
            column = min(self._columns.unused)
            raise VestigeError(f"{self.path.name}: --field names the column {column!r}, which no record has")

    def notes(self) -> Iterator[str]:
        """What was passed over so far."""
        if self._columns.passed_over:
            yield f"These columns are not used: {', '.join(list(self._columns.passed_over)[:12])}."
        if self._reader.dropped_blocks:
            yield f"Content that is not text is left out: {', '.join(list(self._reader.dropped_blocks)[:12])}."


def stream_chats(path: Path, renamed: Mapping[str, str] | None = None) -> Iterator[Chat]:
    return iter(ChatStream(path, renamed))
