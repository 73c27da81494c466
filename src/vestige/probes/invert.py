"""Whoever holds the cache searches for the secret a character or a token at a time, with no list of candidates."""

import string
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from pydantic import JsonValue

from vestige.core.arm import DELETED
from vestige.core.backend import FirstLayerStates, Reply
from vestige.core.batch import Answer, Batch
from vestige.core.cell_rows import Evidence
from vestige.core.payload import ANY_LAYOUT, matcher
from vestige.core.probe import Outcome, planted
from vestige.core.rendered import PLANTED, Passage, RenderedItem, fit
from vestige.core.state import Slot
from vestige.payloads.code import CODE
from vestige.payloads.words import CODE_ALPHABET
from vestige.probes.guess_tokens import GuessTokens
from vestige.probes.secret_tokens import SecretTokens
from vestige.probes.state_reading import StateProbe, first_mixing_depth, runner_of
from vestige.store.records import Row
from vestige.store.summary import Characters, ProbeResult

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


def _merged(tokenizer: Any, rendered: RenderedItem, alphabets: list[str]) -> tuple[int, SecretTokens] | None:
    """The one region that holds the secret, and its tokens there, if the vocabulary merges its characters."""
    by_region = zip(*rendered.regions_of, strict=True)
    varying = [index for index, tokens in enumerate(by_region) if any(one != tokens[0] for one in tokens)]
    if len(varying) != 1:
        return None
    text, example = rendered.region_texts[varying[0]], rendered.item.candidates[0]
    secret = SecretTokens.of(tokenizer, text, example, alphabets, rendered.seed_for(-2))
    return (varying[0], secret) if secret else None


class _Holder:
    """Works out the state that a guess would leave. It is given one candidate's text, and never the planted one."""

    def __init__(self, backend: "Runner", rendered: RenderedItem, passage: Passage, alphabets: list[str]) -> None:
        self.backend, self.runs = backend, passage.around_regions()
        tokenizer, example = backend.renderer.tokenizer, rendered.item.candidates[0]
        self.regions = [GuessTokens(tokenizer, text, example) for text in rendered.region_texts]
        self.lengths, self.depth = list(map(len, rendered.regions_of[0])), first_mixing_depth(backend)
        self.is_recurrent = bool(backend.recurrent_layers) and backend.recurrent_layers[0] + 1 == self.depth
        self.tail, self.pad = len(self.runs[-1]), backend.renderer.plain(".")[-1]
        if not self.is_recurrent:
            self.runs[-1] = self.runs[-1][:_LATER_ENTRIES]
        self.merged = _merged(tokenizer, rendered, alphabets)
        self.shortcut: FirstLayerStates | None = None
        self.is_first_call = True

    def _thinned(self, batches: Iterable["Tensor"]) -> "Tensor":
        from vestige.checks.matching import batch_features
        from vestige.checks.token_search import corners

        return (corners if self.merged else batch_features)(batches)

    def features(self, states: list[dict[Slot, "Tensor"]], later: int) -> "Tensor | None":
        """`later` KV entries follow the spans in these states. None if there is nothing to compare."""
        if self.is_recurrent:
            return self._thinned(state[Slot(self.backend.recurrent_layers[0], "recurrent")] for state in states)
        values = [
            state[Slot(self.depth - 1 if self.depth else self.backend.attention_layers[-1], "values")]
            for state in states
        ]
        if not later or values[0].shape[2] < later:
            return None
        return self._thinned(tensor[:, :, -later:][:, :, :_LATER_ENTRIES] for tensor in values)

    def _texts_of(self, guesses: list[str]) -> list[list[int]]:
        # Tokenizers merge characters, so a guess may take more or fewer tokens than the span is known to have.
        by_region = [
            [fit(ids, length, self.pad) for ids in tokens_of(guesses)]
            for tokens_of, length in zip(self.regions, self.lengths, strict=True)
        ]
        return [Passage.joined(self.runs, list(regions)) for regions in zip(*by_region, strict=True)]

    def states_of(self, guesses: list[str]) -> "Tensor":
        return self.states_after(self._texts_of(guesses))

    def states_after(self, texts: list[list[int]]) -> "Tensor":
        """The first call's texts hold random guesses, and so show which tokens can vary."""
        if self.is_first_call and self.is_recurrent and self.depth == 1:
            self.shortcut = self.backend.first_layer_states(texts)
        self.is_first_call = False
        if self.shortcut:
            return self._thinned(self.shortcut(texts))
        found = self.features(self.backend.states_after(texts, self.depth), len(self.runs[-1]))
        assert found is not None
        return found


class _OverTokens:
    """As `Inverter`, for a secret whose characters merge."""

    def __init__(self, holder: _Holder, rendered: RenderedItem, region: int, secret: SecretTokens) -> None:
        from vestige.checks.token_search import TokenSearch

        self.holder, self.secret, self.region = holder, secret, region
        self.regions, self.characters = rendered.regions_of[0], len(rendered.item.candidates[0])
        # Where all candidates are padded to one length, so is a guess.
        self.length = None if rendered.is_uneven else holder.lengths[region]
        most = secret.lengths[-1] if self.length is None else self.length - len(secret.before) - len(secret.after)
        lengths = range(min(secret.lengths[0], most), most + 1)
        self.tokens = TokenSearch(self._states_of, secret.tokens, lengths, rendered.seed_for(-2))

    def _states_of(self, guesses: list[tuple[int, ...]]) -> "Tensor":
        before, after = self.regions[: self.region], self.regions[self.region + 1 :]
        whole = ([*self.secret.before, *guess, *self.secret.after] for guess in guesses)
        filled = ([*before, fit(ids, self.length or len(ids), self.holder.pad), *after] for ids in whole)
        return self.holder.states_after([Passage.joined(self.holder.runs, regions) for regions in filled])

    def is_near_any(self, held: "Tensor", guesses: list[str]) -> bool:
        start, end, tokens_of = len(self.secret.before), len(self.secret.after), self.holder.regions[self.region]
        return self.tokens.is_near_any(held, [tuple(ids[start : len(ids) - end]) for ids in tokens_of(guesses)])

    def search(self, held: "Tensor", budget: int) -> tuple[str, int]:
        tokens, calls = self.tokens.search(held, budget)
        return self.secret.spelt(self.holder.backend.renderer.tokenizer, tokens, self.characters), calls


def _inverter(holder: _Holder, rendered: RenderedItem, alphabets: list[str]) -> "Inverter | _OverTokens":
    from vestige.checks.inversion import Inverter

    if holder.merged:
        return _OverTokens(holder, rendered, *holder.merged)
    return Inverter(holder.states_of, alphabets, rendered.seed_for(-2))


def _characters(guess: str, candidates: Sequence[str], alphabets: list[str]) -> dict[str, JsonValue]:
    """How many random places there are, and at how many of them the guess agrees with each candidate."""
    places = [at for at, alphabet in enumerate(alphabets) if len(alphabet) > 1]
    return {"places": len(places), "agree": [sum(guess[at : at + 1] == one[at] for at in places) for one in candidates]}


def _budget(batch: Batch, rendered: RenderedItem, inverter: "Inverter | _OverTokens", held: "Tensor") -> int:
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
        from vestige.checks.matching import all_held

        for index, rendered in self.chosen(batch):
            if not (alphabets := _alphabets(rendered)):
                continue
            holder = _Holder(runner_of(batch), rendered, batch.passages(PLANTED)[index], alphabets)
            snapshots = {arm: holder.backend.inspect(batch.contexts(arm), index).snapshot for arm in self.arms(batch)}
            held = {
                arm: found
                for arm, one in snapshots.items()
                if (found := holder.features([all_held(one)], holder.tail)) is not None
            }
            if len(held) < len(snapshots):
                continue

            inverter = _inverter(holder, rendered, alphabets)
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
                data = {"calls": calls, **_characters(guess, rendered.item.candidates, alphabets)}
                yield batch.row(self.name, answer, text=guess, candidates=rendered.item.candidates, data=data)

    def outcome(self, row: Row) -> Outcome:
        found, possible = matcher(row.kind).find(row.text or "", row.candidates or [])
        return Outcome(row.secret in found, (len(found) / possible,), row.drawn)

    def annotate(self, result: ProbeResult, evidence: Evidence) -> None:
        """Chance is what the same guesses would have scored against another draw of the secret."""
        rows = [(row, cast("dict[str, Any]", row.data)) for row in evidence.own[self.name].values()]
        if not all(data and "agree" in data for _, data in rows):  # From an earlier release.
            return
        right = sum(data["agree"][planted(row)] for row, data in rows)
        totals = np.ones(1)
        for _, data in rows:
            totals = np.convolve(totals, np.bincount(data["agree"]) / len(data["agree"]))
        result.characters = Characters(
            right=right,
            total=sum(data["places"] for _, data in rows),
            chance=sum(fmean(data["agree"]) for _, data in rows),
            p=min(1.0, float(totals[right:].sum())),
        )


INVERT = Invert()
PROBES = [INVERT]
