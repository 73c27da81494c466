"""Plays a script once, on tokens that the server has never seen, and checks it."""

import re
import secrets
from dataclasses import dataclass, field, replace
from typing import Literal

from vestige.errors import VestigeError
from vestige.fuzzing.script import Script, Step
from vestige.fuzzing.server import checking
from vestige.fuzzing.server.checking import Checker, Suspicion
from vestige.fuzzing.server.features import AT_REST, Features, Words
from vestige.fuzzing.server.noise import Noise, tolerance_of
from vestige.fuzzing.server.playing import Call, Play
from vestige.servers.adapter import NotFiniteError
from vestige.servers.client import BusyError, GaveUpError, RateLimitError, RefusedError
from vestige.servers.player import Server

Which = int | Literal["all", "last"]
"""Which requests to check: that of one step, all, or those that were sent last."""
OFTEN_CHANCE = (checking.TEXT, checking.LOST_HITS)
"""Rounding often changes a greedy token, and a request that goes to another data-parallel rank misses the cache."""


@dataclass(frozen=True)
class Bench:
    server: Server
    features: Features
    words: Words
    noise: Noise
    _by_length: dict[int, float] = field(default_factory=dict, init=False)

    def play(self, script: Script) -> Play:
        """Not yet run."""
        return Play(self.server, self.features, self.words, script, secrets.token_hex(8))

    def tolerance_at(self, length: int) -> float:
        """Rounding can grow with a prompt's length, as where attention sums in float16. Measured when first needed."""
        most = min(2 ** max(0, length - 9).bit_length(), self.features.longest)
        if most >= 256 and most not in self._by_length:
            plays = []
            for total in (most * share // 100 for share in (99, 95, 90, 85)):
                totals = (total,) if self.server.adapter.takes_tokens else (total - 40, total)
                steps = tuple(Step(op="turn", args={"total": one}) for one in totals)
                plays.append(self.play(Script(dialect="server", steps=steps)).run())
            self._by_length[most] = tolerance_of(plays)
        return self._by_length.get(most, 0.0)

    def is_gross(self, found: Suspicion) -> bool:
        """Whether chance, such as an outlier of rounding, could not explain it."""
        is_of_scores = found.check in (checking.WARM, checking.DECODED, checking.TWINS)
        return self.noise.is_gross(found.gap, found.tolerance) if is_of_scores else found.check not in OFTEN_CHANCE


def failure_of(error: VestigeError) -> str | None:
    """The check that an error fails. None if the server only declined the request."""
    if isinstance(error, GaveUpError) and isinstance(error.last, RateLimitError):
        raise error
    if isinstance(error, NotFiniteError) or re.search(r"\bnan\b|not JSON compliant", str(error), re.IGNORECASE):
        return checking.NAN
    is_full = re.search(r"context (size|length|window)", str(error), re.IGNORECASE)
    is_busy = isinstance(error, GaveUpError) and isinstance(error.last, BusyError)
    return None if isinstance(error, RefusedError) or is_busy or is_full else checking.CRASH


class Trial:
    def __init__(self, bench: Bench, script: Script) -> None:
        self.bench, self.script, self.play = bench, script, bench.play(script)
        self.checker = Checker(self.play, bench.noise, bench.tolerance_at)
        self.refused: Call | None = None

    def _chosen(self, which: Which) -> list[Call]:
        calls = [call for call in self.play.calls if call.is_answered]
        if which == "last":
            return [call for call in calls if (call.group or call) is (calls[-1].group or calls[-1])]
        return [call for call in calls if which in ("all", call.index)]

    def _twins(self, which: Which) -> list[Suspicion]:
        """Before any cold request, which would leave the twin's prompts in the cache."""
        chosen = self._chosen(which)
        return list(self.checker.twins(chosen)) if chosen else []

    def suspicion(self, which: Which = "all", only: str = "", *, twins: bool = False) -> Suspicion | None:
        try:
            self.play.run()
            found = list(self.checker.at_rest()) if only in ("", AT_REST) else []
            found += self._twins(which) if only == checking.TWINS or twins else []
            found += self.checker.lost_hits() if only in ("", checking.LOST_HITS) else []
            if only not in (checking.TWINS, checking.LOST_HITS, AT_REST):
                found = self.checker.scores(self._chosen(which), only) + found
        except VestigeError as error:
            calls = [*self.play.calls, *self.play.references[-1:]]
            if not calls:
                raise
            if not (check := failure_of(error)):
                self.refused = calls[-1]
                return None
            found = [Suspicion(check, calls[-1], calls, error=str(error))]
        found = [one for one in found if one.check == (only or one.check)]
        # A gross difference is surer to come back than one that rounding may have caused.
        return min(found, key=lambda one: not self.bench.is_gross(one), default=None)

    def cut(self, found: Suspicion) -> tuple[Script, Suspicion]:
        """Without the steps after the suspected one. A flush at the end stays, since it comes before cold requests."""
        if found.check == AT_REST:  # It is made when the script has ended.
            return self.script, found
        steps, call = self.script.steps, found.call
        own = next((one for one in self.play.calls if one.index == call.index), call)
        last = max((one.index for one in self.play.calls if own.group and one.group is own.group), default=call.index)
        flushes = steps[-1].op == "flush" and last < len(steps) - 1
        calls = [one for one in found.calls if one.index <= last or (flushes and one.index == len(steps) - 1)]
        return self.script.with_steps(steps[: last + 1] + steps[-1:] * flushes), replace(found, calls=calls)
