"""The reading that arms share: each token is read once for each distinct state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from vestige.engine.reader import Reader
from vestige.engine.state import State


@dataclass(frozen=True)
class Passage:
    prefix: list[int]
    span: list[int]
    distractor: list[int]
    filler: list[int]

    @property
    def place(self) -> range:
        return range(len(self.prefix), len(self.prefix) + len(self.span))


class Reading:
    """A batch of passages, read up to `distance`, which may only grow.

    A twin, which differs from the `original` in its spans alone, shares all that never saw them.
    """

    def __init__(self, reader: Reader, passages: list[Passage], original: "Reading | None" = None) -> None:
        self.reader, self.passages, self.original = reader, passages, original
        self.places = [passage.place for passage in passages]
        self.distance = 0
        self._streams: dict[str, tuple[State, list[int]]] = {}

    @cached_property
    def before(self) -> State:
        """Just before the span."""
        if self.original:
            return self.original.before
        return self.reader.read(self.reader.empty(len(self.passages)), [passage.prefix for passage in self.passages])

    @cached_property
    def after(self) -> State:
        """Just after the span."""
        return self.read_span(self.before)

    def read_span(self, state: State) -> State:
        return self.reader.read(state, [passage.span for passage in self.passages])

    @property
    def tails(self) -> list[list[int]]:
        return [passage.distractor + passage.filler[: self.distance] for passage in self.passages]

    def stream(self, name: str, start: Callable[[], State]) -> State:
        """`start()` after it has read the tails, going on from the last distance at which `name` was asked for."""
        state, done = self._streams.get(name) or (start(), [0] * len(self.passages))
        tails = self.tails
        state = self.reader.read(state, [tail[count:] for tail, count in zip(tails, done, strict=True)])
        self._streams[name] = state, [len(tail) for tail in tails]
        return state

    @property
    def visible(self) -> State:
        return self.stream("visible", lambda: self.after)

    @property
    def deleted(self) -> State:
        return self.original.deleted if self.original else self.stream("deleted", lambda: self.before)
