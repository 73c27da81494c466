"""A user's file as a stream of chats, each in the OpenAI shape and with its text as it stands in the file."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vestige import limits
from vestige.core.conversation import Message
from vestige.errors import VestigeError
from vestige.files import explain
from vestige.importers import chats, formats
from vestige.importers.columns import Columns
from vestige.importers.formats import transcripts
from vestige.importers.parts import PassedOver, RawChat
from vestige.importers.records import Record, read_records
from vestige.store.item import Item

_MOST_EVENTS_BEFORE_A_MESSAGE = 200


@dataclass(frozen=True)
class Chat:
    where: str
    """Such as "line 3", "record 3" in a JSON array, or "lines 1-80" for a transcript."""
    messages: list[Message]
    """A tool call's arguments are JSON text or a mapping, as in the file. Empty for an item written as a `span`."""
    tools: list[dict[str, Any]]
    fields: dict[str, Any]
    """The record's other keys of an item, such as `id`, `span`, or `text` and its `labels`."""
    raw: list[tuple[str, Any]]
    """Its messages as the file has them, each with its place."""
    passed_over: list[PassedOver]
    beside: dict[str, Any]
    """The record's columns that are not used."""
    lines: list[str]
    """In a transcript, the line on which each of `messages` begins."""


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
        self.path, self._columns = path, Columns(renamed or {})
        self._passed_over: dict[str, None] = {}
        self._without_messages = 0
        self._has_branches = False

    def _sources(self, record: Any) -> Iterable[RawChat] | None:
        """None for a record in no known format."""
        if not isinstance(record, dict):
            raise ValueError("expected one JSON object for each item")
        record = self._columns.flat(record)
        if record.get("messages") == [] and not record.keys() & {"span", "text", "system", "choices", "response"}:
            return []
        return [RawChat([], record)] if self._columns.holds_item(record) else formats.sources(record)

    def _chat(self, where: str, source: RawChat) -> Chat:
        own, others = self._columns.split_named(source.columns)
        is_chat = bool(source.messages) or not self._columns.holds_span(source.columns)
        replies = formats.take_replies(others) if is_chat else []
        columns = own | (formats.with_usual_names(others) if is_chat else others)
        fields = self._columns.read(columns, is_chat=is_chat)
        given, system, tools = (fields.pop(key, None) for key in ("messages", "system", "tools"))
        if source.messages or (given is None and "span" in fields):
            given = source.messages
        elif given is None and isinstance(fields.get("text"), str):
            given = [{"role": "user", "content": fields["text"]}]
        elif given is None:
            raise ValueError("it has no `messages`, `span` or `text`. Name your columns with --field KEY=COLUMN")
        elif not isinstance(given, list) or not given:
            raise ValueError("`messages` must be a list of one message or more")

        placed = list(zip(source.places or (f"message {at}" for at in range(1, len(given) + 1)), given, strict=True))
        if placed and system:
            placed.insert(0, ("the system prompt", {"role": "system", "content": system}))
        placed += [("the reply", reply) for reply in replies]
        read, passed_over = chats.read_messages(placed, splits_replies=source.splits_replies)
        messages, lines = [message for _, message in read], [place for place, _ in read if place.startswith("line")]
        self._passed_over |= dict.fromkeys(filter(None, [*(one.name for one in passed_over), source.unread]))
        beside = {column: value for column, value in columns.items() if not self._columns.key_of(column)}
        tools = chats.tools(tools) if tools else []
        return Chat(where, messages, tools, fields, source.raw or placed, passed_over, beside, lines)

    def _chats(self, where: str, sources: Iterable[RawChat]) -> Iterator[Chat]:
        for source in sources:
            own_place = f"{where}, {source.within}" if source.within else where
            self._has_branches |= source.within.startswith("branch")
            with errors_at(self.path, own_place):
                chat = self._chat(own_place, source)
            yield chat

    def _from_records(self, records: Iterable[Record]) -> Iterator[Chat]:
        for where, record in records:
            with errors_at(self.path, where):
                sources = self._sources(record)
                self._without_messages += sources == []
                yield from self._chats(where, [RawChat([], record)] if sources is None else sources)

    def _from_events(self, records: Iterable[Record]) -> Iterator[Chat]:
        if self.path.stat().st_size > limits.TRANSCRIPT_BYTES:
            limit = f"{limits.TRANSCRIPT_BYTES // 2**20} MiB"
            raise VestigeError(f"{self.path.name}: larger than the limit of {limit} for a file with a message a line")
        for events in transcripts.by_chat(records):
            first, last = events[0].where, events[-1].where
            where = first if first == last else f"{first.replace(' ', 's ')}-{last.split()[-1]}"
            with errors_at(self.path, where):
                source = transcripts.source(events)
            yield from self._chats(where, [source] if source.messages else [])

    def _is_event(self, record: Record) -> bool:
        with errors_at(self.path, record.where):
            return self._sources(record.fields) is None

    def __iter__(self) -> Iterator[Chat]:
        records = read_records(self.path, lambda column: bool(self._columns.key_of(column)) or formats.reads(column))
        start = [next(records)]
        if is_event := self._is_event(start[0]):
            start += islice(records, _MOST_EVENTS_BEFORE_A_MESSAGE)
        is_transcript = is_event and any(transcripts.is_message(record.fields) for record in start)
        yield from (self._from_events if is_transcript else self._from_records)(chain(start, records))
        if self._columns.unused:
            column = min(self._columns.unused)
            raise VestigeError(f"{self.path.name}: --field names the column {column!r}, which no record has")

    def notes(self) -> Iterator[str]:
        """What was passed over so far."""
        if self._columns.passed_over:
            yield f"These columns are not used: {self._columns.passed_over_names()}."
        if self._passed_over:
            yield f"Media and metadata in messages are skipped: {', '.join(self._passed_over)}."
        if self._has_branches:
            yield "Each branch of a chat, from an edited prompt or a regenerated reply, is read as a chat of its own."
        if self._without_messages:
            yield f"Records with no messages are left out: {self._without_messages:,}."


def stream_chats(path: Path, renamed: Mapping[str, str] | None = None) -> Iterator[Chat]:
    return iter(ChatStream(path, renamed))
