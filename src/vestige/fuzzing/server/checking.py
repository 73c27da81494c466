"""The checks of one play. Each gives suspicions, which count only once they come back on fresh tokens."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from vestige.fuzzing.script import Step
from vestige.fuzzing.server.features import AT_REST, flood
from vestige.fuzzing.server.noise import Noise, gap
from vestige.fuzzing.server.playing import Call, Piece, Play
from vestige.servers.distance import between_steps, by_position
from vestige.servers.prompts import common_start

WARM, DECODED, TWINS, TEXT = "warm against cold", "decode against prefill", "twins", "warm text against cold"
SALTS, ADAPTERS = "reuse across salts", "reuse across adapters"
FORGOTTEN, LOST_HITS = "reuse after forget", "hits kept after forget"
NAN, COLLAPSE, CRASH = "NaN", "collapse", "crash"

_TEXT_CHARACTERS = 12
"""Rounding alone parts two greedy texts sooner or later, so only their starts are compared."""
_CHANCE_REUSE, _CHANCE_REUSE_IN_CHAT = 8, 32
"""Tokens. Unrelated prompts share a template's start, and a few words by chance."""


@dataclass(frozen=True)
class Suspicion:
    check: str
    call: Call
    calls: list[Call]
    """All that a program must send to show it. Where two answers differ, the last is the other one."""
    gap: float = math.inf
    tolerance: float = 0.0
    positions: tuple[int, int] = (0, 0)
    """Of the compared token, in the call's answer and in the other."""
    error: str = ""
    wanders: bool = False
    """Whether it strikes another request each time, as a race does, or a block that is handed out again."""


@dataclass
class Checker:
    play: Play
    noise: Noise
    tolerance_at: Callable[[int], float]
    """By the length of a prompt. It may send requests."""
    counts: Counter[str] = field(default_factory=Counter)
    hits: int = 0
    """Comparisons in which the server reports that one side reused much more than the other."""
    is_unrepeatable: bool = False
    """Whether even a plain repeat left other bytes in the cache, so that twins show nothing."""

    def _tolerance(self, call: Call, size: float) -> float:
        overlaps = any(step.op in ("together", "drop") for step in self.play.script.steps)
        usual = self.noise.in_batches if overlaps else self.noise.alone
        return max(usual, self.tolerance_at(len(_tokens(call)))) if usual < size < math.inf else usual

    @cached_property
    def _chance_reuse(self) -> int:
        play = self.play
        template = len(play.prompt([Piece("", 0, "user", [], ".")]).tokens)
        return template + (_CHANCE_REUSE if play.adapter.takes_tokens else _CHANCE_REUSE_IN_CHAT)

    def _suspicion(self, check: str, call: Call, other: Call, size: float, at: tuple[int, int]) -> Iterator[Suspicion]:
        self.counts[check] += 1
        if size > (tolerance := self._tolerance(call, size)):
            yield Suspicion(check, call, [*self.play.calls, other], size, tolerance, at)

    def _against_cold(self, call: Call) -> Iterator[Suspicion]:
        cold = self.play.cold(call)
        warm, fresh = call.response, cold.response
        self.hits += abs(warm.reach - fresh.reach) > self._chance_reuse
        yield from self.reuse(cold)
        if not self.play.adapter.gives_scores:
            length = min(_TEXT_CHARACTERS, len(warm.text), len(fresh.text))
            size = 0.0 if warm.text[:length] == fresh.text[:length] else math.inf
            yield from self._suspicion(TEXT, call, cold, size, (0, 0)) if length else ()
        elif gaps := by_position(warm.steps, fresh.steps):
            # The first that is too large: later ones only follow from it.
            at = next((at for at, size in enumerate(gaps) if size > self._tolerance(call, size)), 0)
            yield from self._suspicion(WARM, call, cold, gaps[at], (at, at))

    def _against_prefill(self, call: Call) -> Iterator[Suspicion]:
        steps = call.response.steps[: len(call.response.tokens)]
        last = max((at for at, step in enumerate(steps) if step.top), default=0) or len(steps) - 1
        positions = {last, last // 2} if call.step.op == "repeat" else {last}
        for at in range(1, len(steps)) if call.step.args.get("every") else sorted(positions):
            if at > 1 or (at == 1 and call.step.args.get("every")):
                prefilled = self.play.cold(call, at, "prefilled")
                for step in prefilled.response.steps[:1]:
                    yield from self._suspicion(DECODED, call, prefilled, between_steps(steps[at], step), (at, 0))

    def _collapse(self, call: Call) -> Iterator[Suspicion]:
        """A model may well repeat itself. It does not give every token the same score, or repeat an unlikely one."""
        steps = call.response.steps
        is_flat = any(len(step.top) >= 5 and len(set(step.top.values())) == 1 for step in steps)
        is_stuck = len(steps) >= 4 and len({step.chosen for step in steps}) == 1
        if is_flat or (is_stuck and all(_has_likelier(step.top, step.chosen) for step in steps)):
            yield Suspicion(COLLAPSE, call, self.play.calls)

    def reuse(self, call: Call) -> Iterator[Suspicion]:
        """Reuse that only a forgotten request, or one under another salt or adapter, could have made possible."""
        adapter, own = self.play.adapter, _prompt(call)
        shared: dict[str, int] = Counter()
        is_warm = call in self.play.calls
        for other in self.play.calls + ([] if is_warm else self.play.references):
            is_later = other.index > call.index and not (call.group and other.group is call.group)
            if other is not call and other.request and not (is_later and is_warm):
                is_salted = adapter.takes_salt and other.route.salt != call.route.salt
                scope = SALTS if is_salted else ADAPTERS if other.route.lora != call.route.lora else ""
                scope = scope or FORGOTTEN * (is_warm and self.play.is_forgotten(other, call.index))
                shared[scope] = max(shared[scope], common_start(own, _tokens(other)))
        allowed = shared[""] + self._chance_reuse
        check = next((check for check in (FORGOTTEN, ADAPTERS, SALTS) if shared[check] > allowed), None)
        if check and call.response.reused is not None:
            self.counts[check] += 1
            if call.response.reach > allowed:
                calls = self.play.calls + [call] * (not is_warm)
                yield Suspicion(check, call, calls, tolerance=allowed)

    def scores(self, calls: list[Call], only: str = "") -> list[Suspicion]:
        """The calls' suspicions, the earliest first. Last prompt first, so that each follows another than it did."""
        play, found = self.play, list[Suspicion]()
        flood(play.player.server, play.words, *play.features.evicting)
        for call in reversed(calls):
            own = [*self.reuse(call), *self._collapse(call)]
            own += self._against_cold(call) if only not in (DECODED, COLLAPSE) else ()
            own += self._against_prefill(call) if only in ("", DECODED, NAN, CRASH) else ()
            found = [one for one in own if one.check == (only or one.check)] + found
        return found

    def twins(self, calls: list[Call]) -> Iterator[Suspicion]:
        """Plays the script again, with all text changed that the last of the calls does not hold."""
        kept = {piece.name for piece in calls[-1].pieces}
        if all(piece.name in kept for call in self.play.calls for piece in call.pieces):
            return
        twin = self.play.again(kept)
        pairs = [(call, _same_call(twin, call)) for call in calls]
        pairs = [(call, other) for call, other in pairs if other.pieces == call.pieces and other is not call]
        if not pairs:
            return
        self.counts[TWINS] += 1
        call, other = max(pairs, key=lambda pair: gap(*pair))
        gaps = by_position(call.response.steps, other.response.steps) or [0.0]
        size = max(gaps)
        tolerance = self._tolerance(call, size)
        if self.noise.twins < size <= tolerance and _follows_the_text(self.play, kept, call, other):
            tolerance = self.noise.twins
        if size > tolerance:
            played = [*self.play.calls, *twin.calls[: twin.calls.index(other) + 1]]
            yield Suspicion(TWINS, call, played, size, tolerance, (gaps.index(size),) * 2)

    def lost_hits(self) -> Iterator[Suspicion]:
        """A chat's hit from just before another chat was forgotten must be there just after."""
        calls = self.play.calls
        for before, forget, after in zip(calls, calls[1:], calls[2:], strict=False):
            is_other_chat = before.step.seq == after.step.seq != forget.step.seq and before.route == after.route
            if forget.step.op != "forget" or forget.running or not is_other_chat or not after.is_answered:
                continue
            if 0 < (hit := before.response.reach) < common_start(_tokens(before), _prompt(after)):
                self.counts[LOST_HITS] += 1
                # A cache may lose hits by itself.
                if after.response.reach < hit <= _same_call(self.play.without_forgets(), after).response.reach:
                    yield Suspicion(LOST_HITS, after, calls, tolerance=hit)

    def at_rest(self) -> Iterator[Suspicion]:
        """A twin in which only forgotten text is changed must leave no block that the play itself did not leave."""
        play, digests = self.play, self.play.adapter.block_digests
        forgets = [call for call in play.calls if call.step.op == "forget"]
        kept = {piece.name for call in play.calls if not play.is_forgotten(call) for piece in call.pieces}
        is_repeatable = not any(call.group or call.step.op in ("drop", "flood") for call in play.calls)
        is_all_kept = all(piece.name in kept for call in play.calls for piece in call.pieces)
        if AT_REST in play.features.lacking or not forgets or is_all_kept or not is_repeatable:
            return
        before = digests()
        twin = play.again(kept)
        if new := digests() - before:
            play.again(None)
            if digests() - before - new:
                self.is_unrepeatable = True
                return
        self.counts[AT_REST] += 1
        if new:
            look = replace(forgets[-1], step=Step(op="digest"))
            calls = [*play.calls, replace(look, name="before"), *twin.calls, replace(look, name="after")]
            yield Suspicion(AT_REST, forgets[-1], calls, error=f"{len(new)} blocks")


def _has_likelier(top: dict[str, float], chosen: str) -> bool:
    """Beside the tokens that end a text, which a server may have been told not to write."""
    return sum(logprob > top.get(chosen, -math.inf) + 1 for logprob in top.values()) >= 8


def _prompt(call: Call) -> list[int]:
    return call.request.prompt.tokens if call.request else []


def _tokens(call: Call) -> list[int]:
    return _prompt(call) + call.response.tokens


def _same_call(play: Play, call: Call) -> Call:
    return next((other for other in play.calls if other.index == call.index), call)


def _follows_the_text(play: Play, kept: set[str], own: Call, twin: Call) -> bool:
    """Twins round alike, so a small difference counts if it comes and goes with the other text, and only with that."""
    if own.response.reused != twin.response.reused or any(call.group or call.step.op == "drop" for call in play.calls):
        return False
    for is_twin in (False, False, True, True):
        call = _same_call(play.again(kept if is_twin else None), own)
        if call.response.reused != own.response.reused or gap(call, twin if is_twin else own) > gap(own, twin) / 5:
            return False
    return True
