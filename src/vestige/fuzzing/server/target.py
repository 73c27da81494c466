"""`ServerTarget`: confirms what the checks suspect, within a budget of requests."""

import math
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from vestige import limits
from vestige.errors import VestigeError
from vestige.fuzzing.records import About, Coverage, Fault
from vestige.fuzzing.script import Script, Step
from vestige.fuzzing.server import checking, wording
from vestige.fuzzing.server.checking import Suspicion
from vestige.fuzzing.server.confirming import confirmed, recurs
from vestige.fuzzing.server.drawing import calibration_steps, default_scripts, draw_steps
from vestige.fuzzing.server.features import AT_REST, Features, Words
from vestige.fuzzing.server.noise import Noise, gap, measured
from vestige.fuzzing.server.playing import ARGUMENTS, Call
from vestige.fuzzing.server.program import program
from vestige.fuzzing.server.trial import Bench, Trial, failure_of
from vestige.fuzzing.shrinking import with_smaller_number
from vestige.fuzzing.target import Outcome, Target
from vestige.servers.client import retried
from vestige.servers.player import Server

_MOST_REQUESTS, _MOST_AFTER_A_FAULT, _SHRINKING_REQUESTS = 1200, 1000, 350
_MOST_IN_A_STEP = 256
"""Requests or tokens of a reply, in a script from a file."""
_NUMBERS = ("count", "total", "reply", "keep")


class ServerTarget(Target):
    dialect = "server"
    basic_operations = frozenset({"system", "turn", "edit", "delete", "regenerate", "branch"})
    confirmations = 0
    """`check` does that itself: a race does not come back every time."""

    def __init__(self, server: Server, features: Features, words: Words, *, has_budget: bool, replays: bool) -> None:
        self.adapter, self.has_budget, self.replays = server.adapter, has_budget, replays
        self.bench = Bench(server, features, words, Noise())
        self.default_scripts = default_scripts(features)
        self.notes: list[str] = []
        self._is_down = self._is_calibrated = False
        self._hits = self._unrepeatable = self._shrinking_ends = 0
        self._unconfirmed: Counter[str] = Counter()
        self._evidence: dict[str, Suspicion] = {}
        self._canary = self.bench.play(self._script([Step(op="turn", args={"count": 40})]))
        self._baseline: Call | None = None
        self._first: Script | None = None
        self._calibrate()

    def _script(self, steps: list[Step]) -> Script:
        return Script(dialect=self.dialect, steps=tuple(steps))

    def _calibrate(self) -> None:
        """If the server fails here, the script that it failed on is the run's first."""
        play = self._canary
        try:
            asked = play.run().calls[0]
            one, other = play.cold(asked), play.cold(asked)
            self._baseline = other if gap(one, other) < 1 else None
            plays = []
            for steps in calibration_steps(self.bench.features):
                play = self.bench.play(self._script(steps))
                plays.append(play.run())
            if self.adapter.gives_scores:
                self.bench = replace(self.bench, noise=measured(*plays))
            self._is_calibrated = True
        except VestigeError as error:
            if not failure_of(error):
                raise
            self._first = play.script

    def draw(self, rng: random.Random, number: int) -> Script:
        return self._first if self._first and not number else self._script(draw_steps(rng, number, self.bench.features))

    def is_spent(self) -> bool:
        most = _MOST_AFTER_A_FAULT if self._evidence else _MOST_REQUESTS
        return self._is_down or (self.has_budget and self.adapter.client.requests > most)

    def _lasting_damage(self, trial: Trial, found: Suspicion | None) -> Suspicion | None:
        """A server that is down or poisoned fails every script, so the last one can be neither confirmed nor shrunk."""
        canary, noise, calls = self._canary, self.bench.noise, trial.play.calls
        before, after = None if found else self._baseline, None
        try:
            for _ in range(4 * bool(calls)):  # One that follows another request may differ by what that left behind.
                after = retried(lambda: canary.cold(canary.calls[0], name="after"))
                if not before or not noise.is_gross(gap(after, before), noise.in_batches):
                    return None
        except VestigeError as error:
            return found or Suspicion(failure_of(error) or checking.CRASH, calls[-1], calls, error=str(error))
        if not (before and after):
            return None
        fixed = [replace(piece, name="fixed") for piece in after.pieces]
        before = replace(before, name="before", pieces=fixed, index=calls[-1].index)
        calls = [before, *calls, replace(after, pieces=fixed)]
        return Suspicion(checking.COLLAPSE, before, calls, gap(after, before), noise.in_batches, error=wording.CHANGED)

    def _fault(self, script: Script, found: Suspicion) -> Fault:
        self._evidence[script.as_json()] = found
        of_scores = found.check in (checking.WARM, checking.DECODED, checking.TWINS, checking.TEXT, checking.COLLAPSE)
        cause = wording.cause(found) + f" {wording.LASTS}" * self._is_down
        return Fault(check=found.check, cause=cause, script=script, kind="scores" if of_scores else found.check)

    def _check_smaller(self, script: Script, like: Fault) -> Fault | None:
        if self._is_down or self.adapter.client.requests > self._shrinking_ends or not script.steps:
            return None
        trial, before = Trial(self.bench, script), self._evidence[like.script.as_json()]
        if not (found := trial.suspicion("all" if before.wanders else "last", like.check)):
            return None
        if found.gap < min(2 * found.tolerance, before.gap):  # It would show too faintly to be of use.
            return None
        script, found = (script, replace(found, wanders=True)) if before.wanders else trial.cut(found)
        if found.check in (checking.NAN, checking.CRASH) and self._lasting_damage(trial, found):
            self._is_down = True
        elif not recurs(self.bench, script, found, 1 if self.bench.is_gross(found) else 2, 0):
            return None
        return self._fault(script, found)

    def check(self, script: Script, like: Fault | None = None) -> Outcome:
        start = time.perf_counter()
        outcome = Outcome(self._check_smaller(script, like)) if like else self._check_drawn(script)
        self.seconds += time.perf_counter() - start
        return outcome

    def _check_drawn(self, script: Script) -> Outcome:
        twins = self.replays or script.seed % 3 == 0 or any(step.op == "short" for step in script.steps)
        trial = Trial(self.bench, script)
        found = trial.suspicion(twins=twins and self.adapter.gives_scores)
        outcome = Outcome(ran=trial.play.ran, checks=trial.checker.counts)
        outcome.refused.update([trial.refused.step.op] if trial.refused else [])
        self._hits += trial.checker.hits
        self._unrepeatable += trial.checker.is_unrepeatable

        is_error = found is not None and found.check in (checking.NAN, checking.CRASH)
        damage = self._lasting_damage(trial, found) if is_error else None
        if found and not damage:
            if shown := confirmed(trial, found):
                outcome.fault = self._fault(*shown)
            else:
                is_large = self.bench.is_gross(found) or math.inf > found.gap > 10 * found.tolerance
                self._unconfirmed["error" if is_error else "gross" if is_large else "small"] += 1
        if not outcome.fault and (damage := damage or self._lasting_damage(trial, None)):
            self._is_down = True
            outcome.fault = self._fault(*trial.cut(damage) if is_error else (script, damage))
        self._shrinking_ends = self.adapter.client.requests + _SHRINKING_REQUESTS
        return outcome

    def smaller(self, script: Script) -> Iterator[Script]:
        for name in _NUMBERS:
            # Only bold changes: each attempt costs requests.
            for one in with_smaller_number(script, name, 2 if name == "reply" else 1):
                pairs = zip(script.steps, one.steps, strict=True)
                if any(new.args.get(name, 0) <= old.args.get(name, 0) // 2 for old, new in pairs if old != new):
                    yield one

    def _leaks(self, script: Script, found: Suspicion) -> bool:
        is_of_scores = found.check in (checking.WARM, checking.DECODED) and not self._is_down
        twins = (Trial(self.bench, script).suspicion(found.call.index, checking.TWINS) for _ in range(2))
        return is_of_scores and all(twins)

    def explained(self, fault: Fault) -> Fault:
        found, bench = self._evidence[fault.script.as_json()], self.bench
        leaks = found.check == checking.TWINS or self._leaks(fault.script, found)
        # Against a cold answer, the same fault takes half as many lines to show.
        if found.check == checking.TWINS and (warm := Trial(bench, fault.script).suspicion("last", checking.WARM)):
            found, fault = warm, self._fault(fault.script, warm)
        is_known = leaks and self.adapter.kind == "llama" and any(step.op == "restore" for step in fault.script.steps)
        return fault.model_copy(
            update={
                "cause": fault.cause
                + f" {wording.LEAKS}" * (leaks and found.check != checking.TWINS)
                + f" {wording.CHECKPOINTS}" * is_known,
                "code": program(self.adapter, bench.words, bench.features, found),
                "timeline": wording.timeline(fault.script, found),
            }
        )

    def require_playable(self, script: Script) -> None:
        for number, step in enumerate(script.steps, 1):
            if step.op not in ARGUMENTS:
                raise VestigeError(f"step {number}: a server's script has no operation {step.op!r}")
            if why := self.bench.features.lacking.get(step.op):
                raise VestigeError(f"step {number}: {step.op} cannot be played: {why}")
            for name, value in step.args.items():
                is_length = name in ("count", "total", "keep") and step.op not in ("together", "flood")
                most = limits.DISTANCE if is_length else _MOST_IN_A_STEP
                if name not in ARGUMENTS[step.op].split() or not isinstance(value, int) or not 0 <= value <= most:
                    raise VestigeError(f"step {number}: {step.op} cannot take {name}={str(value)[:40]}")

    def undecided(self, coverage: Coverage) -> list[str]:
        noise, never_hit = self.bench.noise, self.adapter.reports_reuse and not (self._hits or self.replays)
        has_scores, lost = self.adapter.gives_scores, self._unconfirmed
        is_blind = has_scores and self._is_calibrated and noise.signal <= noise.alone
        reasons = {
            "no comparison could be made": not coverage.checks,
            "the server gives no log-probabilities, and greedy text shows only gross faults": not has_scores,
            "the server failed while its rounding was being measured": not self._is_calibrated,
            f"rounding moves scores by up to {noise.alone:.2g} nats, and a wrong state by {noise.signal:.2g}": is_blind,
            f"cache hits move scores by {noise.of_hits_alone:.2g} nats, and repeats and decoding hardly at all: "
            "that may be a lossy cache and not rounding": noise.of_hits_alone > 0,
            "no request that reused a prompt could be compared with a cold one": never_hit,
            f"{lost['gross']} differences were too large for rounding, and did not come back": lost["gross"] > 1,
            f"{lost['error']} scripts ended in an error that did not come back": lost["error"] > 3,
            "the cache's bytes differ even in a plain repeat, so twins cannot tell what forget leaves": (
                self._unrepeatable and not coverage.checks.get(AT_REST)
            ),
            "the server refused many of the scripts": 3 * sum(coverage.refused.values()) > coverage.scripts,
        }
        return [reason for reason, holds in reasons.items() if holds]

    def _notes(self) -> Iterator[str]:
        adapter, features = self.adapter, self.bench.features
        if count := self._unconfirmed.total():
            yield f"Differences that fresh tokens did not confirm: {count}."
        if not adapter.reports_reuse:
            yield "The server does not report reuse, so hits are not confirmed." + (
                " vLLM does with --enable-prompt-tokens-details." * (adapter.engine == "vLLM")
            )
        yield from self.notes
        if not adapter.goes_cold and features.evicting[0]:
            yield "The server has no way to bypass its cache, so cold requests follow enough traffic to empty it."

    def about(self) -> About:
        adapter, features, noise = self.adapter, self.bench.features, self.bench.noise
        lacking = dict(features.lacking)
        if not adapter.takes_tokens:
            lacking |= dict.fromkeys((checking.DECODED, "one-token prompts"), "a chat endpoint takes no token ids")
        if not adapter.goes_cold and not features.evicting[0]:
            how = "" if "flood" not in lacking else "; --dedicated tries to empty it"
            lacking["cold answers after a chat's first turn"] = f"the server has no way to bypass its cache{how}"
        if adapter.gives_scores and noise.in_batches > 2 * noise.alone:
            lacking[f"a leak of under {noise.in_batches:.2g} nats within a batch"] = "batching moves scores as much"
        tolerance = f"{noise.alone:.2g} nats alone and {noise.in_batches:.2g} in batches"
        return About(
            target=adapter.engine or "server",
            model=PurePath(adapter.model).name if adapter.model.endswith(".gguf") else adapter.model,
            setup=adapter.versions
            | ({"tolerance": tolerance} if adapter.gives_scores else {})
            | {"longest prompt": f"{features.longest:,}", "requests": f"{adapter.client.requests:,}"},
            operations=[op for op in ARGUMENTS if op not in lacking],
            lacking=lacking,
            notes=list(self._notes()),
        )
