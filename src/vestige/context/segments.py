"""What a context holds, as a list of segments. The model's state is only ever derived from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

Author = Literal["caller", "template", "model"]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    stops: tuple[int, ...]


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


def as_tokens(ids: Sequence[int] = ()) -> NDArray[np.int64]:
    return np.array(ids, np.int64)


def starts(segments: Sequence[Segment]) -> list[int]:
    """Where each segment starts, and then where the last one ends."""
    return list(accumulate((len(segment.tokens) for segment in segments), initial=0))


def opened(segments: Sequence[Segment]) -> list[Segment]:
    """`segments` behind the opening that the first of them asks for."""
    opening = segments[0].opening if segments else ()
    return [Segment(as_tokens(opening), None, "template"), *segments] if opening else list(segments)
