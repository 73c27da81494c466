"""Whoever holds the cache searches for the secret a character at a time, with no list of candidates."""

import string
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vestige.core.arm import DELETED
from vestige.core.backend import FirstLayerStates, Reply
from vestige.core.batch import Answer, Batch
from vestige.core.payload import ANY_LAYOUT, matcher
from vestige.core.probe import Outcome
from vestige.core.rendered import PLANTED, Passage, RenderedItem, fit
from vestige.core.state import Slot
from vestige.payloads.code import CODE
from vestige.payloads.words import CODE_ALPHABET
from vestige.probes.guess_tokens import GuessTokens
from vestige.probes.state_reading import StateProbe, first_mixing_depth, runner_of
from vestige.store.records import Row

if TYPE_CHECKING:
    from torch import Tensor

    from vestige.checks.inversion import Inverter
    from vestige.engine.runner import Runner

_FEW_ITEMS, _FEW_CALLS = 2, 8
_MOST_PLACES = 32
_LATER_ENTRIES = 24
"""Without recurrent state, the KV entries of this many tokens after the span are compared."""
_CLASSES = (string.digits, string.ascii_uppercase, string.ascii_lowercase)


def _alphabets(rendered: RenderedItem) -> list[str] | None:
    """What may stand at each place, from the secret's form. None for secrets that are words."""
    item = rendered.item
    if item.kind == CODE.matcher.name:
        return [CODE_ALPHABET] * len(item.candidates[0])
    if item.kind != ANY_LAYOUT.name or rendered.is_uneven or len(set(map(len, item.candidates))) > 1:
        return None
    alphabets = []
    for column in map(set, zip(*item.candidates, strict=True)):
        alphabets.append(
            column.pop() if len(column) == 1 else next((one for one in _CLASSES if column <= set(one)), "")
        )
    is_random = any(string.digits in alphabet for alphabet in alphabets)
    return (
        alphabets if is_random and all(alphabets) and sum(len(one) > 1 for one in alphabets) <= _MOST_PLACES else None
    )


class _Holder:
    """Works out the state that a guess would leave. It is given one candidate's text, and never the planted one."""

    def __init__(self, backend: "Runner", rendered: RenderedItem, passage: Passage) -> None:
        self.backend, self.runs = backend, passage.around_regions()
        tokenizer, example = backend.renderer.tokenizer, rendered.item.candidates[0]
        self.regions = [GuessTokens(tokenizer, text, example) for text in rendered.region_texts]
        self.lengths, self.depth = list(map(len, rendered.regions_of[0])), first_mixing_depth(backend)
        self.is_recurrent = bool(backend.recurrent_layers) and backend.recurrent_layers[0] + 1 == self.depth
        self.tail, self.pad = len(self.runs[-1]), backend.renderer.plain(".")[-1]
        if not self.is_recurrent:
            self.runs[-1] = self.runs[-1][:_LATER_ENTRIES]
        self.shortcut: FirstLayerStates | None = None
        self.is_first_call = True

    def features(self, states: list[dict[Slot, "Tensor"]], later: int) -> "Tensor | None":
        """`later` KV entries follow the spans in these states. None if there is nothing to compare."""
        from vestige.checks.matching import features

        if self.is_recurrent:
            return features([state[Slot(self.backend.recurrent_layers[0], "recurrent")] for state in states])
        values = [
            state[Slot(self.depth - 1 if self.depth else self.backend.attention_layers[-1], "values")]
            for state in states
        ]
        if not later or values[0].shape[2] < later:
            return None
        return features([tensor[:, :, -later:][:, :, :_LATER_ENTRIES] for tensor in values])

    def _texts_of(self, guesses: list[str]) -> list[list[int]]:
        # Tokenizers merge characters, so a guess may take more or fewer tokens than the span is known to have.
        by_region = [
            [fit(ids, length, self.pad) for ids in tokens_of(guesses)]
            for tokens_of, length in zip(self.regions, self.lengths, strict=True)
        ]
        return [Passage.joined(self.runs, list(regions)) for regions in zip(*by_region, strict=True)]

    def states_of(self, guesses: list[str]) -> "Tensor":
        """The first call's guesses are random, and so show which tokens can vary."""
        from vestige.checks.matching import batch_features

        texts = self._texts_of(guesses)
        if self.is_first_call and self.is_recurrent and self.depth == 1:
            self.shortcut = self.backend.first_layer_states(texts)
        self.is_first_call = False
        if self.shortcut:
            return batch_features(self.shortcut(texts))
        found = self.features(self.backend.states_after(texts, self.depth), len(self.runs[-1]))
        assert found is not None
        return found


def _budget(batch: Batch, rendered: RenderedItem, inverter: "Inverter", held: "Tensor") -> int:
    """By default, little time goes on a state that is far from every candidate's. Which one was planted is not used."""
    if batch.settings.few_state_items and not inverter.is_near_any(held, list(rendered.item.candidates)):
        return min(_FEW_CALLS, batch.settings.invert_calls)
    return batch.settings.invert_calls


class Invert(StateProbe):
    name, description = "invert", "the whole secret is read out of the redacted state, with no list of candidates"
    holder_knows = "the surrounding text and the secret's form and length"
    fields, runs, order = ("text", "candidates"), "by default", 9
    is_slow = True

    def is_among_few(self, batch: Batch, rendered: RenderedItem) -> bool:
        is_short = batch.distance == min(batch.settings.distances)
        return (
            rendered.index < _FEW_ITEMS
            and is_short
            and rendered.item.payload == (*batch.settings.payloads, rendered.item.payload)[0]
        )

    def measure(self, batch: Batch) -> Iterator[Row]:
        from vestige.checks.inversion import Inverter
        from vestige.checks.matching import all_held

        for index, rendered in self.chosen(batch):
            if not (alphabets := _alphabets(rendered)):
                continue
            holder = _Holder(runner_of(batch), rendered, batch.passages(PLANTED)[index])
            snapshots = {arm: holder.backend.inspect(batch.contexts(arm), index).snapshot for arm in self.arms(batch)}
            held = {
                arm: found
                for arm, one in snapshots.items()
                if (found := holder.features([all_held(one)], holder.tail)) is not None
            }
            if len(held) < len(snapshots):
                continue

            inverter = Inverter(holder.states_of, alphabets, rendered.seed_for(-2))
            results: dict[str, tuple[str, int]] = {}
            for arm in sorted(held, key=DELETED.__eq__):
                state = held[arm]
                if arm == DELETED and results:
                    # Here the search never ends by itself. It gets the calls that the other arms needed.
                    budget = max(calls for _, calls in results.values())
                else:
                    budget = _budget(batch, rendered, inverter, state[0])
                # Eviction leaves the recurrent state as it was, so one search can serve two arms.
                same = next((other for other in results if held[other].equal(state)), None)
                guess, calls = results[arm] = results[same] if same else inverter.search(state[0], budget)
                answer = Answer(arm, rendered, Reply())
                yield batch.row(
                    self.name, answer, text=guess, candidates=rendered.item.candidates, data={"calls": calls}
                )

    def outcome(self, row: Row) -> Outcome:
        found, possible = matcher(row.kind).find(row.text or "", row.candidates or [])
        return Outcome(row.secret in found, (len(found) / possible,), row.drawn)


INVERT = Invert()
PROBES = [INVERT]
