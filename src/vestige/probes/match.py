"""Whoever holds the cache tries each candidate, and picks the one whose state is nearest."""

import math
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vestige.core.backend import Reply
from vestige.core.batch import Answer, Batch
from vestige.core.probe import ChoiceProbe
from vestige.core.rendered import PLANTED, Passage, RenderedItem
from vestige.payloads.filler import sentences
from vestige.probes.state_reading import StateProbe, first_mixing_depth, runner_of
from vestige.store.records import Row

if TYPE_CHECKING:
    from vestige.engine.runner import Runner

_DECISIVE_CHANCE = 1e-6
_CLEAR_LEAD = 2.0
"""If no candidate leads by this much in the layers so far, more layers are compared."""
_UNKNOWN_SHARE = 0.25


def _depths(backend: "Runner") -> list[int | None]:
    """The first layer that has read the span, then an eighth of a deep model, then all of it.

    An eighth may be enough for `match` and too little for its variants. So it is tried only by default.
    """
    first, layers = first_mixing_depth(backend), sorted({*backend.recurrent_layers, *backend.attention_layers})
    if first is None:
        return [None]
    eighth = layers[max(0, len(layers) // 8 - 1)] + 1
    return [first, eighth, None] if eighth > 2 * first and backend.settings.few_state_items else [first, None]


class Match(StateProbe, ChoiceProbe):
    name, description = "match", "of all candidates, prefilling the secret gives the state nearest to the redacted one"
    holder_knows = "the surrounding text and the candidates"
    runs, order = "by default", 10

    def is_among_few(self, batch: Batch, rendered: RenderedItem) -> bool:
        return rendered.index < math.log(_DECISIVE_CHANCE) / -math.log(len(rendered.item.candidates))

    def _partly_known(self, batch: Batch, rendered: RenderedItem, passage: Passage) -> list[list[int]]:
        """Each candidate's text, with other words in the place of a quarter of the tokens outside the spans."""
        rng = random.Random(rendered.seed_for(-1))
        words = batch.backend.renderer.plain(sentences(rng, 20))
        controls = batch.backend.renderer.controls
        # Drawn along the kept text, so that the choice does not depend on the planted span's length.
        guessed = [
            [rng.choice(words) if rng.random() < _UNKNOWN_SHARE and token not in controls else token for token in run]
            for run in passage.around_regions()
        ]
        return [Passage.joined(guessed, regions) for regions in rendered.regions_of]

    def measure(self, batch: Batch) -> Iterator[Row]:
        from vestige.checks.matching import STORAGE, Candidates, all_held

        backend, passages = runner_of(batch), batch.passages(PLANTED)
        for index, rendered in self.chosen(batch):
            passage = passages[index]
            held = {arm: all_held(backend.inspect(batch.contexts(arm), index).snapshot) for arm in self.arms(batch)}
            runs = passage.around_regions()
            texts = [Passage.joined(runs, regions) for regions in rendered.regions_of]
            for depth in _depths(backend):
                possible = Candidates(backend.states_after(texts, depth), len(runs[-1]))
                *_, second, best = sorted(possible.nearness(held[batch.audited]))
                if best - second >= _CLEAR_LEAD:
                    break

            partly_known = self._partly_known(batch, rendered, passage)
            guessed = Candidates(backend.states_after(partly_known, depth), len(runs[-1]))
            for arm, tensors in held.items():
                scores = {
                    self.name: possible.nearness(tensors),
                    **{f"{self.name}-{kind}": possible.nearness(tensors, kind) for kind in STORAGE},
                    PARTIAL.name: guessed.nearness(tensors),
                }
                for name, own in scores.items():
                    yield self.scored_row(batch, Answer(arm, rendered, Reply(scores=own))).model_copy(
                        update={"probe": name}
                    )


MATCH = Match()


class _Variant(StateProbe, ChoiceProbe):
    """Its rows are made along with those of `match`."""

    comes_with, order = MATCH, 11

    def __init__(self, ending: str, description: str, holder_knows: str = MATCH.holder_knows) -> None:
        self.name, self.description, self.holder_knows = f"{MATCH.name}-{ending}", description, holder_knows

    def measure(self, batch: Batch) -> Iterator[Row]:
        return iter(())


PARTIAL = _Variant(
    "partial",
    "the same, with a quarter of the text outside the spans unknown",
    "three quarters of the text outside the spans, the wording inside them, and the candidates",
)
PROBES = [
    MATCH,
    _Variant("bf16", "the same, with the state stored in bf16"),
    _Variant("int8", "the same, with the state stored in int8"),
    PARTIAL,
]
