"""How a log is split into forward calls. That decides the state's last bits, so it follows from the log alone."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from vestige.context.segments import Log
from vestige.errors import VestigeError


class Call(NamedTuple):
    start: int
    tokens: list[int]
    private: bool
    """Whether a private segment begins in it."""
    begins_turn: bool


def _can_join(log: Log, index: int) -> bool:
    """Whether a segment may share a call with the one before. A reply that is stepped, and its framing, may not."""
    is_chat = log[index].role and (log[index - 1].role or not log[index - 1].key)
    return bool(is_chat) and not any(one.stepped or one.pending for one in log[max(0, index - 1) : index + 2])


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise VestigeError(f"{name} must be a whole number, at least 1")


@dataclass(frozen=True)
class CallSizes:
    interval: int
    """The most tokens in a call."""
    spacing: int
    """Chat turns share a call until it has this many tokens."""

    @staticmethod
    def of(interval: int, spacing: int | None, *, share: bool) -> "CallSizes":
        """On a GPU a short call takes about as long as a full one, so by default turns `share` calls there."""
        _require_count("checkpoint_interval", interval)
        if spacing is None:
            spacing = max(1, interval // 2) if share else 1
        _require_count("checkpoint_spacing", spacing)
        return CallSizes(interval, spacing)

    def calls(self, log: Log, position: int) -> Iterator[Call]:
        """From `position`, where a call begins, to the end of the log or to its first pending reply."""
        tokens: list[int] = []
        private = begins_turn = False
        stop = len(log) if log.first_pending is None else log.first_pending
        for index in range(bisect_right(log.starts, position) - 1, stop):
            segment = log[index]
            if tokens and (len(tokens) >= self.spacing or not _can_join(log, index)):
                yield Call(position, tokens, private, begins_turn)
                position, tokens, private = position + len(tokens), [], False

            size, done = 1 if segment.stepped else self.interval, max(0, position - log.starts[index])
            while done < len(segment.tokens):
                if not tokens:
                    begins_turn = bool(segment.role) and not done and not segment.stepped
                part = segment.tokens[done : done + size - len(tokens)].tolist()
                tokens, private, done = tokens + part, private or (segment.private and not done), done + len(part)
                if len(tokens) == size:
                    yield Call(position, tokens, private, begins_turn)
                    position, tokens, private = position + size, [], False
        if tokens:
            yield Call(position, tokens, private, begins_turn)

    def shared(self, old: Log, new: Log, position: int) -> int:
        """Up to where two logs make the same calls. They must be known to do so up to `position`."""
        for own, other in zip_longest(self.calls(old, position), self.calls(new, position)):
            if own is None or other is None or own.tokens != other.tokens:
                break
            position += len(own.tokens)
        return position
