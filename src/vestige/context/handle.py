"""What a `Context` hands back: handles for what it holds, and receipts for what it erased."""

from dataclasses import dataclass
from typing import Protocol
from uuid import UUID

from vestige.context.compose import Composer
from vestige.context.edit import Replies
from vestige.context.history import History
from vestige.context.leftovers import Kind
from vestige.context.segments import FinishReason, Log, Segment, ids_of


class _Owner(Protocol):
    """The part of `Context` that a handle reads."""

    _composer: Composer
    _history: History

    @property
    def _segments(self) -> Log: ...

    def _locate(self, target: object) -> range: ...


class Handle:
    """Refers to one message or append, wherever edits move it. It holds no text, and stays valid after `load`."""

    def __init__(self, key: UUID, context: _Owner) -> None:
        self._key, self._context = key, context

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Handle({self._key})"

    def __deepcopy__(self, memo: object) -> "Handle":
        """Itself: `dataclasses.asdict` of a receipt must not copy the context out of an erase's reach."""
        return self

    @property
    def _segments(self) -> tuple[Segment, ...]:
        self._context._locate(self)
        log = self._context._segments
        return log[log.places[self._key]]

    @property
    def span(self) -> range:
        """Its token indices now."""
        return self._context._locate(self)

    @property
    def text(self) -> str:
        """Its text now. For a generated reply, without the turn's framing."""
        own, history = self._segments, self._context._history
        if any(segment.author == "model" for segment in own):
            content = None if own[0].source is None else history.message_of(own).get("content")
            return content if isinstance(content, str) else history.text_of(own)
        return self._context._composer.decode(ids_of(segment for segment in own if segment.author != "template"))

    @property
    def finish_reason(self) -> FinishReason | None:
        """For a generated reply: `stop` if it ended by itself, and `length` if it was cut off and can be continued."""
        return next((one.finish_reason for one in reversed(self._segments) if one.author == "model"), None)


@dataclass(frozen=True)
class Leftover:
    """A place where erased text, or a distinctive part of it, remains in the context."""

    handle: Handle | None
    """None for the tools, and for what the chat template writes itself."""
    message: int | None
    """An index into `context.messages`, if it lies in a message."""
    field: str
    """The message's key, such as `content` or `tool_calls`; or `tools`, `template`, `text` or `tokens`."""
    characters: range
    """In the string or argument that holds it. For `tokens`, token indices."""
    kind: Kind

    def __str__(self) -> str:
        if self.message is not None:
            return f"messages[{self.message}][{self.field!r}]"
        return f"the {self.field} of {self.handle}" if self.handle else f"the {self.field}"


@dataclass(frozen=True)
class Receipt:
    """What an edit did. It gives the positions and lengths of erased text, never the text."""

    erased: tuple[range, ...]
    """Token indices, as they were before."""
    checkpoint: int
    """The position that reading began again from; 0 is the start."""
    tokens_replayed: int
    replies: Replies
    replies_touched: tuple[Handle, ...]
    seconds: float
    leftovers: tuple[Leftover, ...] = ()
