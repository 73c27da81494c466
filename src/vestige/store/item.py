"""An item: a text or conversation with a place for a secret, the candidates for it, and the one that was planted."""

import json
import random
from collections import Counter
from typing import Any, Self

from pydantic import ConfigDict, Field, model_validator

from vestige import limits
from vestige.files import digest
from vestige.store.base import Stored

SECRET = "{secret}"
"""Stands in an item's text wherever the secret goes."""
PLAIN_TEXT = "text"
"""The `kind` of a user's own candidates, which are matched as they were typed."""


class Fact(Stored):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    question: str = Field(min_length=1)
    answer: str = Field(min_length=1)
    lead: str = ""
    statement: str = ""
    """Where set, the filler opens with it, and the fact is asked only at distances that hold it whole."""


class Item(Stored):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    id: str = ""
    payload: str = Field("custom", min_length=1)
    prefix: str = ""
    span: str = ""
    distractor: str = ""
    messages: tuple[dict[str, Any], ...] | None = None
    """A conversation in the OpenAI form, in place of the three texts above."""
    tools: tuple[dict[str, Any], ...] | None = None
    question: str = Field(min_length=1)
    indirect: str | None = Field(None, min_length=1)
    candidates: tuple[str, ...] = Field(max_length=limits.CANDIDATES)
    secret: str | None = None
    lead: str = ""
    """The start of the answer, prefilled before the candidates are scored."""
    retained: tuple[Fact, ...] = ()
    kind: str = PLAIN_TEXT
    """The name of the `Matcher` that finds a secret in an answer."""
    wording: dict[str, str] = {}
    """What stands in the span for a candidate, where that is not the candidate itself."""
    symbols: tuple[Fact, ...] = ()
    """The independent symbols of a long secret, each one of `candidates`."""
    drawn: bool = False
    """Whether the secret was drawn uniformly. Only then is the chance of guessing it known."""
    seed: int = 0
    where: str = ""
    """Its place in the user's file, such as "line 3". No hash covers it."""

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if self.messages is not None and (self.prefix or self.span or self.distractor):
            raise ValueError("give `messages`, or `prefix`, `span` and `distractor`, not both")
        if self.messages is None and SECRET not in self.span:
            raise ValueError(f"the span has no {SECRET}")
        if self.messages is not None and SECRET not in json.dumps(self.messages):
            raise ValueError(f"no message has {SECRET}")
        if len(self.candidates) < 2:
            raise ValueError("an item needs at least two candidates")
        if not all(map(str.strip, self.candidates)):
            raise ValueError("a candidate is empty")
        if len(set(self.candidates)) < len(self.candidates):
            raise ValueError(f"the candidate {Counter(self.candidates).most_common(1)[0][0]!r} is repeated")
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

    def worded(self, candidate: str) -> str:
        return self.wording.get(candidate, candidate)

    def span_with(self, candidate: str) -> str:
        return self.span.replace(SECRET, self.worded(candidate))

    def draw(self, seed: int) -> "Item":
        """This item with a secret, drawn from a random stream that shaped nothing else in it."""
        if self.secret is not None:
            return self
        secret = random.Random(f"{seed}/{self.id}/draw").choice(self.candidates)
        return self.model_copy(update={"secret": secret, "drawn": True, "seed": seed})


def item_hashes(items: list[Item]) -> dict[str, str]:
    """One for each payload, so that a payload added later leaves the others as they were registered."""
    by_payload: dict[str, list[object]] = {}
    for item in items:
        by_payload.setdefault(item.payload, []).append(item.model_dump(exclude={"where"}, exclude_defaults=True))
    return {f"items/{payload}": digest(own) for payload, own in by_payload.items()}
