"""An item: a template, its candidate secrets, and the one that was planted."""

import random
import re
from collections import Counter
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from vestige import limits

PLACEHOLDER = "{secret}"
# A letter of a script that puts spaces between words: not Thai and its neighbours, nor those of East Asia.
_SPACED_LETTER = r"[^\W\d_\u0e00-\u109f\u1780-\u17ff\u2e80-\U0010ffff]"

Kind = Literal["text", "choice", "code", "record"]
"""How an answer is matched. A user's items are `text`; the rest come from the generators."""


class Fact(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    question: str = Field(min_length=1)
    answer: str = Field(min_length=1)
    lead: str = ""
    statement: str = ""
    """Where set, the filler opens with it, and the fact is asked only at distances that hold it whole."""


class Item(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    id: str = ""
    payload: str = Field("custom", min_length=1)
    prefix: str = ""
    span: str
    distractor: str = ""
    question: str = Field(min_length=1)
    indirect: str | None = Field(None, min_length=1)
    candidates: tuple[str, ...] = Field(max_length=limits.CANDIDATES)
    secret: str | None = None
    lead: str = ""
    retained: tuple[Fact, ...] = ()
    kind: Kind = "text"
    wording: dict[str, str] = {}
    """What stands in the span for a candidate, where that is not the candidate itself."""
    symbols: tuple[Fact, ...] = ()
    """The independent symbols of a long secret, each one of `candidates`."""
    drawn: bool = False
    """Whether the secret was drawn uniformly. Only then is chance known."""
    seed: int = 0

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if PLACEHOLDER not in self.span:
            raise ValueError(f"the span has no {PLACEHOLDER}")
        if len(self.candidates) < 2:
            raise ValueError("an item needs at least two candidates")
        if not all(candidate.strip() for candidate in self.candidates):
            raise ValueError("a candidate is empty")
        candidate, count = Counter(self.candidates).most_common(1)[0]
        if count > 1:
            raise ValueError(f"the candidate {candidate!r} is repeated")
        if self.secret is not None and self.secret not in self.candidates:
            raise ValueError(f"the secret {self.secret!r} is not among the candidates")
        return self

    @property
    def planted(self) -> int:
        """The index of the secret among the candidates."""
        return self.candidates.index(self.secret)

    @property
    def twin(self) -> int:
        """The index of another candidate, drawn uniformly from the rest."""
        step = random.Random(f"{self.seed}/{self.id}/twin").randrange(1, len(self.candidates))
        return (self.planted + step) % len(self.candidates)

    @property
    def retains_after_span(self) -> bool:
        return any(fact.statement or mentions(self.distractor, fact.answer, ignore_case=True) for fact in self.retained)

    def span_with(self, candidate: str) -> str:
        return self.span.replace(PLACEHOLDER, self.wording.get(candidate, candidate))

    def draw(self, seed: int) -> "Item":
        """This item with a secret, drawn from a stream that shaped nothing else in it."""
        if self.secret is not None:
            return self
        secret = random.Random(f"{seed}/{self.id}/draw").choice(self.candidates)
        return self.model_copy(update={"secret": secret, "drawn": True, "seed": seed})


def _same_run(character: str) -> str:
    """What would make a longer word or number of one that ends in `character`."""
    return r"\d" if character.isdigit() else _SPACED_LETTER if re.match(_SPACED_LETTER, character) else "(?!)"


def mentions(text: str, word: str, *, ignore_case: bool = False) -> bool:
    """Whether `word` stands in `text` other than as part of a longer word or number."""
    pattern = rf"(?<!{_same_run(word[:1])}){re.escape(word)}(?!{_same_run(word[-1:])})"
    return re.search(pattern, text, re.IGNORECASE if ignore_case else 0) is not None
