"""An item as tokens. Outside its spans and echoes they are the same whichever candidate it holds."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from vestige.core import shapes
from vestige.core.conversation import Conversation
from vestige.store.item import Fact, Item
from vestige.store.records import Echo, Shape

PLANTED, OTHER, SCRAMBLED, REPEAT = "planted", "other", "scrambled", "repeat"
TWINS = (OTHER, SCRAMBLED, REPEAT)
"""The item again: with another candidate, with every token of its spans replaced, and unchanged."""


def fit(tokens: list[int], length: int, pad: int) -> list[int]:
    """Cut or padded to `length`, just before the last token."""
    return tokens[: max(0, min(len(tokens), length) - 1)] + [pad] * (length - len(tokens)) + tokens[-1:][:length]


@dataclass(frozen=True)
class Passage:
    """All that is prefilled before the redaction runs and the question is asked."""

    tokens: list[int]
    spans: tuple[range, ...]
    question: list[int] = field(default_factory=list)
    """What is read next."""
    echoes: tuple[range, ...] = ()
    item: Item | None = None
    """None for a passage that was made up."""
    conversation: Conversation | None = None
    """What the tokens were rendered from, question included. A twin's tokens may be cut or padded to fit."""

    filler: int = 0
    """How many of the last tokens are filler."""

    def followed_by(self, filler: list[int]) -> "Passage":
        return replace(self, tokens=self.tokens + filler, filler=self.filler + len(filler))

    def with_spans(self, new: Sequence[int]) -> "Passage":
        """The same passage with `new` in the spans, one after another."""
        tokens = list(self.tokens)
        for index, token in zip((index for span in self.spans for index in span), new, strict=True):
            tokens[index] = token
        return replace(self, tokens=tokens)

    @property
    def shape(self) -> Shape:
        return shapes.shape_of(self.spans, len(self.tokens))

    @property
    def kept(self) -> list[range]:
        """The runs of tokens before, between and after the spans."""
        starts = [0, *(span.stop for span in self.spans)]
        stops = [*(span.start for span in self.spans), len(self.tokens)]
        return [range(start, stop) for start, stop in zip(starts, stops, strict=True)]

    @property
    def first_difference(self) -> int:
        """How many tokens twins have in common at their start."""
        return min(region.start for region in (*self.spans, *self.echoes))

    def around_regions(self) -> list[list[int]]:
        """The tokens before, between and after all spans and echoes."""
        regions = sorted((*self.spans, *self.echoes), key=lambda region: region.start)
        starts, stops = [0, *(one.stop for one in regions)], [*(one.start for one in regions), len(self.tokens)]
        return [self.tokens[start:stop] for start, stop in zip(starts, stops, strict=True)]

    @staticmethod
    def joined(around: list[list[int]], regions: list[list[int]]) -> list[int]:
        return [token for run, region in zip(around, [*regions, []], strict=True) for token in run + region]

    def without(self, *regions: range) -> list[int]:
        tokens = list(self.tokens)
        for region in sorted(regions, key=lambda region: -region.start):
            del tokens[region.start : region.stop]
        return tokens


@dataclass(frozen=True)
class Question:
    """Tokens from the end of the passage to the start of the answer, and ways that the answer may go on."""

    tokens: list[int]
    lead: list[int]
    candidates: list[list[int]]


@dataclass(frozen=True)
class RetainedFact:
    fact: Fact
    tokens: list[int]
    from_distance: int


@dataclass(frozen=True)
class RenderedItem:
    item: Item
    passages: dict[str, Passage]
    """The planted one and its twins, all of one length."""
    conversations: list[Conversation]
    """With each candidate."""
    regions_of: list[list[list[int]]]
    """For each candidate, its tokens in each span and echo, in the order of the text."""
    region_texts: list[str]
    """Those regions as text, with the first candidate."""
    echoes: list[Echo]
    question: Question
    bare: list[list[int]]
    """The candidates as the very start of the answer, with no lead-in."""
    indirect: list[int] | None
    retained: list[RetainedFact]
    symbols: list[Question]
    tokens_for: Callable[[str], list[int]]
    """Any other question's tokens."""
    index: int = 0
    """Among the items of its payload."""

    @property
    def passage(self) -> Passage:
        return self.passages[PLANTED]

    @property
    def is_uneven(self) -> bool:
        """Whether the length of a span depends on the candidate."""
        return len({tuple(map(len, regions)) for regions in self.regions_of}) > 1

    def seed_for(self, draw: int) -> int:
        """For sampling. It does not depend on which secret was planted."""
        return zlib.crc32(f"{self.item.seed}/{self.item.id}/{draw}".encode())

    def length(self, distance: int, new_tokens: int) -> int:
        """The most tokens that any probe has in its context."""
        asked = [self.question.tokens, self.indirect or [], *(fact.tokens for fact in self.retained)]
        answer = max(new_tokens, len(self.question.lead) + max(map(len, self.question.candidates)))
        return len(self.passage.tokens) + distance + max(map(len, asked)) + answer
