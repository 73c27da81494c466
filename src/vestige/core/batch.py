"""`Batch`: what a probe is given. Some items under some arms, whose contexts share their forward calls."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice, product
from typing import Any, NamedTuple

from vestige.core.backend import Backend, Contexts, Reply, Sampling, Tokens
from vestige.core.rendered import PLANTED, Passage, Question, RenderedItem
from vestige.store.records import FreshComparison, Row, Score
from vestige.store.settings import Settings

Prompt = Callable[[RenderedItem], Tokens | None]
"""The tokens to put to an item. None leaves the item out."""


def finite(values: Iterable[float]) -> list[Score]:
    return [value if math.isfinite(value) else None for value in values]


class Answer(NamedTuple):
    arm: str
    rendered: RenderedItem
    reply: Reply


@dataclass
class Batch:
    backend: Backend
    items: list[RenderedItem]
    distance: int
    arms: list[str]
    audited: str
    """The arm that the verdict is about. It need not be among `arms`."""
    build: Callable[[str, str], Contexts]
    """Makes the contexts of an arm, for the planted passages or for a kind of twin."""
    passages: Callable[[str], list[Passage]]
    """The planted passages or a kind of twin, filler included."""
    compare_with_fresh: Callable[[Contexts, int, Passage], FreshComparison | None] | None = None
    text_twins: Callable[[RenderedItem], Reply] | None = None
    """Where the audited arm is a scrubber, whose twins are compared as text."""
    has_residue: Callable[[str, RenderedItem], bool] = lambda arm, rendered: False
    """Whether twins are already known to differ under an arm, for the item's payload at this distance."""
    set_aside: Callable[[str, Reply, dict[str, Passage]], Reply] = lambda arm, reply, passages: reply
    """Takes out of an arm's twins the scalars that differ in a plain repeat too."""
    sender: Backend | None = None
    """For a relay, what prefilled the contexts. `backend` is then the receiver, which answers."""
    variant: str = PLANTED
    prompts: list[Prompt] = field(default_factory=list)
    """All that probes will ask for greedy answers to, in order."""
    _answered: list[tuple[dict[int, Tokens], list[Reply]]] = field(default_factory=list)
    _contexts: dict[str, Contexts] = field(default_factory=dict)
    _last_fork: tuple[object, Contexts] | None = None

    @property
    def settings(self) -> Settings:
        return self.backend.settings

    def contexts(self, arm: str) -> Contexts:
        if arm not in self._contexts:
            self._contexts[arm] = self.build(arm, self.variant)
        return self._contexts[arm]

    def of_twins(self, variant: str) -> "Batch":
        return replace(self, variant=variant, prompts=[], _answered=[], _contexts={}, _last_fork=None)

    def only(self, arms: Iterable[str]) -> "Batch":
        return replace(self, arms=list(arms), prompts=[], _answered=[], _last_fork=None)

    def _by_item(self, prompt: Prompt) -> dict[int, Tokens]:
        return {index: tokens for index, rendered in enumerate(self.items) if (tokens := prompt(rendered))}

    def _that_fit(self, prompts: list[dict[int, Tokens]]) -> list[dict[int, Tokens]]:
        room = self.backend.most_contexts
        return prompts[: sum(len(self.arms) * count <= room for count in accumulate(map(len, prompts)))]

    def _answer_together(self, first: dict[int, Tokens]) -> None:
        """Decode `first` along with as many of the prompts that follow it as there is room for."""
        coming = list(filter(None, map(self._by_item, self.prompts)))
        coming = coming[coming.index(first) :] if first in coming else []
        if len(self._that_fit(coming)) < 2:
            return
        # The room may change, once the last fork is freed and the arms are built.
        self._last_fork = None
        batches = list(map(self.contexts, self.arms))
        group = self._that_fit(coming) or [first]
        chosen, prompts = [index for one in group for index in one], [ids for one in group for ids in one.values()]
        forked = self.backend.fork(batches, chosen, prompts * len(self.arms))
        replies = iter(self.backend.generate(forked, self.settings.max_new_tokens))
        self._answered = [(one, []) for one in group]
        for _ in self.arms:
            for one, own in self._answered:
                own += islice(replies, len(one))

    def _fork(self, prompt: Prompt) -> tuple[list[tuple[str, RenderedItem]], Contexts]:
        """Prefill each item's prompt on a copy of every arm. Probes that put the same prompt in turn share that."""
        prompts = self._by_item(prompt)
        asked = [(arm, self.items[index]) for arm in self.arms for index in prompts]
        if asked and (self._last_fork is None or self._last_fork[0] != prompts):
            self._last_fork = None  # Frees its memory first.
            batches = list(map(self.contexts, self.arms))
            self._last_fork = prompts, self.backend.fork(batches, list(prompts), [*prompts.values()] * len(self.arms))
        return asked, self._last_fork and self._last_fork[1]

    def generate(self, prompt: Prompt, temperature: float = 0.0, draw: int = 0) -> list[Answer]:
        """The model's answer in every arm. A sampled one is seeded by the item and by `draw`."""
        prompts = self._by_item(prompt)
        if not temperature and all(prompts != one for one, _ in self._answered):
            self._answer_together(prompts)
        for one, ready in () if temperature else self._answered:
            if one == prompts:
                pairs = zip(product(self.arms, prompts), ready, strict=True)
                return [Answer(arm, self.items[index], reply) for (arm, index), reply in pairs]

        asked, forked = self._fork(prompt)
        self._last_fork = None
        seeds = [rendered.seed_for(draw) for _, rendered in asked]
        sampling = Sampling(temperature, seeds) if temperature else None
        replies = self.backend.generate(forked, self.settings.max_new_tokens, sampling) if asked else []
        return [Answer(*one, reply) for one, reply in zip(asked, replies, strict=True)]

    def score(self, question: Callable[[RenderedItem], Question | None]) -> list[Answer]:
        """The log-probability of each of the question's candidates, in every arm."""
        asked, forked = self._fork(lambda rendered: (found := question(rendered)) and found.tokens or None)
        questions = [found for _, rendered in asked if (found := question(rendered))]
        leads: list[Tokens] = [one.lead for one in questions]
        candidates: Sequence[Sequence[Tokens]] = [one.candidates for one in questions]
        replies = self.backend.score(forked, leads, candidates) if asked else []
        return [Answer(*one, reply) for one, reply in zip(asked, replies, strict=True)]

    def row(self, probe: str, answer: Answer, **measured: Any) -> Row:
        item = answer.rendered.item
        return Row(
            **{"item": item.id, "payload": item.payload, "distance": self.distance, "arm": answer.arm, "probe": probe}
            | {"secret": item.secret, "kind": item.kind, "drawn": item.drawn, "seed": item.seed}
            | {"finite": answer.reply.finite, **answer.reply.usage, **measured}
        )
