"""Plays one script, and checks `gone`, `intact` and `gone` at rest."""

import random
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

from torch import Tensor

from vestige.checks.same_draws import SameDraws
from vestige.engine.bits import have_same_bits
from vestige.errors import VestigeError
from vestige.fuzzing.manager.at_rest import Left, RestCheck
from vestige.fuzzing.manager.ledger import Ledger
from vestige.fuzzing.manager.player import ManagerRaised, Place, Play, Player, Watcher
from vestige.fuzzing.manager.reference import Reference, gap
from vestige.fuzzing.manager.steps import PROBE, acted_on, appended
from vestige.fuzzing.manager.tokens import Ids, TokenDrawer
from vestige.fuzzing.script import Script
from vestige.fuzzing.target import Outcome

GONE, INTACT, AT_REST = "gone", "intact", "gone at rest"
_NOT_REPEATABLE = "the logits differ in a plain repeat, so `gone` cannot compare bits. Use deterministic kernels"
_MOST_PROBE_TOKENS = 64
_MOST_REPLAYS = 8
_MOST_REMOVALS = _MOST_EARLIER = 2


@dataclass(frozen=True)
class Bench:
    """What all the trials of a run share."""

    player: Player
    reference: Reference
    rest: RestCheck
    usable_ids: Sequence[int]
    matches_the_engine: bool
    """Whether a new manager's logits are the engine's own, so that either can stand for a fresh prefill."""


@dataclass(frozen=True)
class Failure:
    check: str
    index: int
    """Of the step that shows it."""
    seq: int
    size: float = 0.0
    tolerance: float = 0.0
    labels: Sequence[str] = ()


def _same(first: Tensor, second: Tensor) -> bool:
    return have_same_bits([(first, second)])


class Trial:
    def __init__(self, bench: Bench, script: Script, outcome: Outcome, *, checks_at_rest: bool = True) -> None:
        self.bench, self.outcome, self.rng = bench, outcome, random.Random(script.seed)
        self.is_drawn = script.steps[-1].op == PROBE if script.steps else False
        # Which tokens are rivals depends on the steps that are refused, so the first draw is a guess.
        ledger = Ledger.of(bench.player.rules, script.steps)
        named = (max(names, default=0) for step in script.steps for names in appended(step).values())
        names = range(max(named, default=0) + _MOST_PROBE_TOKENS)
        checks_at_rest &= any(step.op in ("erase", "forget") for step in script.steps)
        for _ in range(3):
            self.ids = TokenDrawer(bench.usable_ids, self.rng, ledger).changed({}, names)
            self.inventories = bench.rest.recorder(self._is_removal_to_check)
            self.play = bench.player.play(script.steps, self.ids, *[self.inventories] * checks_at_rest)
            self.ledger = ledger = self.play.ledger
            self.drawer = TokenDrawer(bench.usable_ids, self.rng, ledger)
            if not self.drawer.has_clash(self.ids):
                break

    def _is_removal_to_check(self, ledger: Ledger) -> bool:
        return len(ledger.steps) - 1 in ledger.removed

    def failure(self, only: str | None = None) -> Failure | None:
        """With `only`, that check of the script's last step."""
        places = list(self.play.logits)
        last = [place for place in places if place[0] == places[-1][0]]
        if not only:
            last = sorted({seq: (index, seq) for index, seq in places if seq in self.ledger.open}.values())
        if only in (None, INTACT) and (place := next(filter(self._has_nan, places), None)):
            return Failure(INTACT, *place, size=float("nan"))
        checks = {
            GONE: map(self.gone, last),
            INTACT: map(self.intact, last if only else [*self._earlier(places, last), *last]),
            AT_REST: map(self.at_rest, self._removals(only)),
        }
        return next((one for name, each in checks.items() if only in (None, name) for one in each if one), None)

    def _has_nan(self, place: Place) -> bool:
        return bool(self.play.logits[place].isnan().any())

    def _earlier(self, places: list[Place], last: list[Place]) -> list[Place]:
        """A later step may repair a fault, and a call can return wrong logits and leave the right state."""
        earlier = [place for place in places if place not in last and place[0]]
        if not self.is_drawn:
            return earlier

        def follows_an_append(place: Place) -> bool:
            steps = [step for step in self.ledger.steps[: place[0] + 1] if place[1] in acted_on(step)]
            return [step.op for step in steps[-2:]] == ["append", "append"]

        likely = [place for place in earlier if not follows_an_append(place)]
        chosen = self.rng.sample(likely, min(len(likely), _MOST_EARLIER))
        return sorted(chosen or self.rng.sample(earlier, min(1, len(earlier))))

    def _removals(self, only: str | None) -> list[int]:
        indices = list(self.inventories.after)
        if only or not self.is_drawn:
            return indices[-1:] if only else indices
        return sorted(self.rng.sample(indices, min(len(indices), _MOST_REMOVALS)))

    def not_held(self, place: Place) -> set[int]:
        steps = self.ledger.steps[: place[0] + 1]
        seen = {name for step in steps for names in appended(step).values() for name in names}
        return seen.difference(self.play.held(place).tokens)

    def _replay(self, index: int, ids: Ids, *watch: Watcher) -> Play | None:
        """Up to a step. None if the manager refuses other steps than it did, so that the plays cannot be compared."""
        for _ in range(_MOST_REPLAYS):
            play = self.bench.player.play(self.ledger.steps[: index + 1], ids, *watch)
            if play.ledger.refused == {at for at in self.ledger.refused if at <= index}:
                return play
        self.outcome.undecided.add("the manager refuses other steps in a twin, so the two cannot be compared")
        return None

    def gone(self, place: Place, changed: set[int] | None = None) -> Failure | None:
        changed = self.not_held(place) if changed is None else changed
        if not changed:
            return None
        ids = self.drawer.changed(self.ids, changed)
        if not (twin := self._replay(place[0], ids)):
            return None
        # The twin also serves every earlier call of a sequence that held none of the changed tokens.
        comparable = (one for one in twin.logits if changed.isdisjoint(twin.held(one).tokens))
        differing = next((one for one in comparable if not _same(twin.logits[one], self.play.logits[one])), None)
        if differing and self._shares_experts(differing, changed):
            return None
        depends = differing is not None and self._depends(differing, changed, ids, twin.logits[differing])
        if depends is None:
            self.outcome.undecided.add(_NOT_REPEATABLE)
            return None
        self.outcome.checks[GONE] += 1
        return Failure(GONE, *differing) if differing and depends else None

    def _shares_experts(self, place: Place, changed: set[int]) -> bool:
        """With experts, a token's rounding depends on the other tokens in its call. `intact` then has to decide."""
        if not self.bench.reference.engine.info.routes_tokens:
            return False
        calls = (set(chain(*appended(step).values())) for step in self.ledger.steps[: place[0] + 1])
        return any(call & changed and not call.isdisjoint(self.play.held(place).tokens) for call in calls)

    def _depends(self, place: Place, changed: set[int], first_ids: Ids, first: Tensor) -> bool | None:
        """Whether it is the changed tokens that make the logits differ. None if they differ in a plain repeat.

        A prefix cache that outlives the manager hits in the twin where it missed before, which rounds otherwise.
        """

        def logits(ids: Ids) -> Tensor | None:
            play = self._replay(place[0], ids)
            return play.logits[place] if play else None

        for _ in range(2):  # Such a cache may also evict between two plays.
            second_ids = self.drawer.changed(first_ids, changed, self.ids)
            second = logits(second_ids)
            if second is not None and _same(first, second):
                return False
            one, other, repeat = map(logits, (first_ids, second_ids, first_ids))
            if one is None or other is None or repeat is None:
                return None
            if _same(one, repeat) and not _same(one, other):
                return True
            first = repeat
        return None

    def _fresh_prefills(self, place: Place) -> Iterable[Tensor | None]:
        """A new manager may answer from a table that the first one filled, so the engine is asked at the last call."""
        held, is_last = self.play.held(place), place == next(reversed(self.play.logits))
        asks_engine = is_last and self.bench.matches_the_engine and held.next_position == len(held.tokens)
        if asks_engine:
            yield self.bench.reference.prefill([self.ids[name] for name in held.tokens])
        if not (asks_engine and self.is_drawn):
            yield self.bench.player.fresh(held, self.ids)

    def intact(self, place: Place) -> Failure | None:
        reference, found = self.bench.reference, self.play.logits[place]
        sizes = [gap(found, fresh) for fresh in self._fresh_prefills(place) if fresh is not None]
        if not sizes:
            return None
        self.outcome.checks[INTACT] += 1
        if max(sizes) <= reference.tolerance:
            return None
        tolerance = reference.tolerance_on([self.ids[name] for name in self.play.held(place).tokens])
        return Failure(INTACT, *place, max(sizes), tolerance) if max(sizes) > tolerance else None

    def at_rest(self, index: int) -> Failure | None:
        removed, ids = set(self.ledger.removed[index]), self.ids
        if self.bench.reference.engine.info.routes_tokens:
            batches = (appended(step) for step in self.ledger.steps[:index] if step.op == "batch")
            removed.difference_update(*(names for rows in batches for names in rows.values()))
        if not removed:
            return None

        def again(has_new_tokens: bool, draws: SameDraws | None = None) -> Left | None:
            nonlocal ids
            ids = self.drawer.changed(ids, removed, self.ids) if has_new_tokens else ids
            recorder = self.bench.rest.recorder(lambda ledger: len(ledger.steps) == index + 1)
            with draws.replayed() if draws else nullcontext():
                return Left.of(recorder, index) if self._replay(index, ids, recorder) else None

        labels = self.bench.rest.dependent(Left.of(self.inventories, index), again, self.outcome)
        if labels == [] and self.outcome.set_aside:  # What was set aside may be a copy under a random mask.
            with_same_draws = partial(again, draws=SameDraws())
            with suppress(ManagerRaised, VestigeError):  # A manager may refuse an id that an earlier play used.
                first = with_same_draws(False)
                labels = self.bench.rest.dependent(first, with_same_draws, self.outcome) if first else None
        if labels is not None:
            self.outcome.checks[AT_REST] += 1
        return Failure(AT_REST, index, self.ledger.steps[index].seq, labels=labels) if labels else None
