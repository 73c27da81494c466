"""What a context holds, as a log of segments. The model's state is only ever derived from it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from vestige.context.sampling import Sampling

Author = Literal["caller", "template", "model"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, eq=False)
class Segment:
    tokens: NDArray[np.int64]
    """An array, not a list, so that it can be overwritten."""
    key: UUID | None
    """Its handle. None for the opening."""
    author: Author = "caller"
    opening: tuple[int, ...] = ()
    """What the tokenizer or template puts before it if it comes first, such as BOS."""
    private: bool = False
    role: str | None = None
    sampling: Sampling | None = None
    """How to generate it again. None for a reply that an edit has cut into."""
    stepped: bool = False
    """Read one token a call. Replay repeats the calls, since other ones would give other last bits."""
    pending: bool = False
    """Still to be generated."""
    finish_reason: FinishReason | None = None
    source: NDArray[np.uint8] | None = None
    """JSON that can be overwritten: the message that it was rendered from, or for the opening, the tools."""

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [self.tokens] if self.source is None else [self.tokens, self.source]

    def copy(self) -> "Segment":
        return replace(self, tokens=self.tokens.copy(), source=None if self.source is None else self.source.copy())


class Log(tuple[Segment, ...]):
    """Segments in order. An edit makes a new log, so what is derived from one is worked out once."""

    @cached_property
    def starts(self) -> list[int]:
        return starts(self)

    @property
    def length(self) -> int:
        return self.starts[-1]

    @cached_property
    def first_pending(self) -> int | None:
        return next((index for index, segment in enumerate(self) if segment.pending), None)

    @cached_property
    def places(self) -> dict[UUID, slice]:
        """Where each handle's segments lie in the log."""
        places: dict[UUID, slice] = {}
        for index, segment in enumerate(self):
            if segment.key:
                places[segment.key] = slice(places[segment.key].start if segment.key in places else index, index + 1)
        return places

    def span(self, key: UUID) -> range:
        return range(self.starts[self.places[key].start], self.starts[self.places[key].stop])

    def with_segment(self, index: int, segment: Segment) -> "Log":
        return Log((*self[:index], segment, *self[index + 1 :]))


def as_tokens(ids: Sequence[int] = ()) -> NDArray[np.int64]:
    return np.array(ids, np.int64)


def ids_of(segments: Iterable[Segment]) -> list[int]:
    return [token for segment in segments for token in segment.tokens.tolist()]


def as_source(value: Any) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(value).encode(), np.uint8).copy()


def from_source(source: NDArray[np.uint8]) -> Any:
    return json.loads(source.tobytes())


def starts(segments: Sequence[Segment]) -> list[int]:
    """Where each segment starts, and then where the last one ends."""
    return list(accumulate((len(segment.tokens) for segment in segments), initial=0))


def opened(segments: Sequence[Segment]) -> list[Segment]:
    """`segments` behind the opening that the first of them asks for."""
    opening = segments[0].opening if segments else ()
    return [Segment(as_tokens(opening), None, "template"), *segments] if opening else list(segments)
