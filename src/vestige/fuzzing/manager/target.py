"""A cache manager as the fuzzer's target."""

import inspect
import random
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from vestige.engine.protocol import Engine
from vestige.errors import VestigeError
from vestige.fuzzing.manager import drawing, explaining
from vestige.fuzzing.manager.at_rest import RestCheck
from vestige.fuzzing.manager.ledger import Held, Ledger, Rules
from vestige.fuzzing.manager.player import ManagerRaised, Player
from vestige.fuzzing.manager.reference import Reference, gap
from vestige.fuzzing.manager.smaller import smaller_steps
from vestige.fuzzing.manager.steps import ARGUMENTS, DIALECT, require_well_formed
from vestige.fuzzing.manager.trial import AT_REST, GONE, INTACT, Bench, Failure, Trial
from vestige.fuzzing.records import About, Coverage, Fault
from vestige.fuzzing.script import Script
from vestige.fuzzing.target import EXCEPTION, Outcome, Target

DEFAULT_MAX_CONTEXT = 1100
_ORDINARY_IDS = range(10, 32_000)
"""Control tokens lie below these, or at the top of a large vocabulary."""
_SIGNATURES = {
    **{"append": "seq, tokens", "close": "seq", "forget": "seq", "truncate": "seq, length"},
    **{"erase": "seq, start, stop", "fork": "seq, new, length", "save": "seq", "restore": "seq, handle"},
    **{"batch": "tokens_by_seq", "skip": "seq, count"},
}


def operations_of(kind: type) -> frozenset[str]:
    """Raises `VestigeError` if the class does not keep the contract."""
    present = frozenset(op for op in _SIGNATURES if callable(getattr(kind, op, None)))
    if "append" not in present:
        raise VestigeError(f"{kind.__name__} has no method append(seq, tokens), which every cache manager needs")
    if ("save" in present) != ("restore" in present):
        present -= {"save", "restore"}
    for op in present:
        method, wanted = inspect.getattr_static(kind, op, None), _SIGNATURES[op]
        try:
            if inspect.isfunction(method):
                inspect.signature(method).bind("self", *wanted.split(", "))
        except TypeError as error:
            raise VestigeError(f"{kind.__name__}.{op} must take (self, {wanted}): {error}") from error
        if inspect.iscoroutinefunction(method):
            raise VestigeError(f"{kind.__name__}.{op} is async. Wrap it in a method that waits for the result")
    return present


def _attributes(objects: list[object]) -> list[object]:
    return [value for one in objects for value in getattr(one, "__dict__", {}).values()]


def _parts_of_the_model(engine: Engine, *, with_kernels: bool) -> list[object]:
    """They are the same for every play, and large. Holding the fast kernels also saves each play from finding them."""
    model = engine.model
    each: list[list[object]] = [getattr(model, name, list)() for name in ("modules", "parameters", "buffers")]
    kernels = _attributes(_attributes([engine.with_fast_kernels()])) if with_kernels else []
    return [engine, *_attributes([engine]), *kernels, getattr(model, "config", model), *chain(*each)]


class ManagerTarget(Target):
    dialect = DIALECT
    basic_operations = frozenset({"append"})

    def __init__(
        self, kind: type, make: Any, engine: Engine, about: About, max_context: int | None, model: Any = None
    ) -> None:
        """`make` makes an instance of `kind`. `model` is what it gets, if not the engine's model."""
        self._kind, self._about, info = kind, about, engine.info
        self.name, self.checks_at_rest = kind.__name__, True
        self.write_steps: explaining.Writer = partial(explaining.manager_calls, self.name)
        longest = min(max_context or DEFAULT_MAX_CONTEXT, info.context_limit or 2**62)
        present = operations_of(kind)
        self.rules = Rules(present - {"skip"}, "skip" in present, longest)
        usable = sorted(set(_ORDINARY_IDS[: info.vocabulary - _ORDINARY_IDS.start]) - engine.stop_tokens())
        if len(usable) < 32:
            raise VestigeError(f"a vocabulary of {info.vocabulary} tokens is too small to draw twins from")

        reference, ids = Reference(engine, usable), dict(enumerate(random.Random(0).sample(usable, 5)))
        expected = reference.prefill(list(ids.values()))
        if expected.isnan().any():
            raise VestigeError(f"the model's own logits hold NaN in {info.dtype_name}. Try another --dtype")
        player = Player(make, kind.__name__, engine.model if model is None else model, self.rules, expected.shape[1])
        has_fast_kernels = model is engine and info.device.type == "cuda"
        rest = RestCheck(player, _parts_of_the_model(engine, with_kernels=has_fast_kernels))
        # Twice, so that a class which cannot be made twice is refused at once. If it raises, the first script says so.
        found = []
        for _ in range(2):
            with suppress(ManagerRaised):
                found.append(player.fresh(Held(0).extended(list(ids)), ids))
        tolerance = reference.tolerance_on(list(ids.values()))
        matches = not found or found[0] is None or gap(found[0], expected) <= tolerance
        self.bench = Bench(player, reference, rest, usable, matches)
        self.confirmations = 3 if reference.is_coarse else 2
        player.seconds = 0.0

    @property
    def seconds(self) -> float:  # type: ignore[override]
        return self.bench.player.seconds

    def about(self) -> About:
        reference, name = self.bench.reference, self.name
        lacking = {op: f"{name} lacks it" for op in ARGUMENTS if not callable(getattr(self._kind, op, None))}
        halves = [op for op in ("save", "restore") if op not in self.rules.operations and op not in lacking]
        notes = {
            "a new manager's logits are not the model's own, so `intact` compares only with a new manager": (
                not self.bench.matches_the_engine
            ),
            "with experts, a token's rounding depends on the others in its call, so only `intact` covers those": (
                reference.engine.info.routes_tokens
            ),
        }
        setup = {"dtype": reference.engine.info.dtype_name, "tolerance": f"{reference.tolerance:.2g}"}
        return self._about.model_copy(
            update={
                "operations": [op for op in ARGUMENTS if op in self.rules.operations],
                "lacking": lacking | dict.fromkeys(halves, "save and restore go together"),
                "setup": self._about.setup | setup | {"longest sequence": f"{self.rules.max_context:,}"},
                "notes": self._about.notes + [note for note, holds in notes.items() if holds],
            }
        )

    def undecided(self, coverage: Coverage) -> list[str]:
        optional = self.rules.operations - self.basic_operations
        chance = 0.05 if self.bench.reference.is_coarse or self.bench.reference.engine.info.routes_tokens else 0.005
        reasons = {
            "no comparison could be made": not coverage.checks,
            "every operation but append was refused, every time": (
                coverage.scripts > 1
                and any(map(coverage.refused.get, optional))
                and not any(map(coverage.ran.get, optional))
            ),
            f"{coverage.unconfirmed} failures did not come back on fresh tokens, which is more than rounding explains. "
            "Look for a race, or a key that collides": coverage.unconfirmed > max(2, coverage.scripts * chance),
        }
        return [reason for reason, holds in reasons.items() if holds]

    def require_playable(self, script: Script) -> None:
        require_well_formed(script)
        if op := next((step.op for step in script.steps if step.op not in self.rules.operations), None):
            raise VestigeError(f"it needs `{op}`, which {self.name} lacks")
        played = [*Ledger.of(self.rules, script.steps).steps, None]
        # A step that only makes sense after a refusal is passed over here, and may still be played.
        if len(played) == 1 or (len(played) <= len(script.steps) and not script.refused):
            number = next((at for at, step in enumerate(script.steps) if step != played[at]), 0) + 1
            raise VestigeError(
                f"step {number} cannot be played: its sequence or save is not there, or it goes past --max-context"
            )

    def draw(self, rng: random.Random, number: int) -> Script:
        return drawing.draw(rng, number, self.rules)

    def smaller(self, script: Script) -> Iterator[Script]:
        return map(script.with_steps, smaller_steps(Ledger.of(self.rules, script.steps, script.refused)))

    def check(self, script: Script, like: Fault | None = None) -> Outcome:
        outcome, only, trial = Outcome(), like.check if like else None, None
        try:
            trial = Trial(self.bench, script, outcome, checks_at_rest=self.checks_at_rest and only in (None, AT_REST))
            ledger = trial.ledger
            failure = trial.failure(only)
        except ManagerRaised as raised:
            ledger = raised.ledger
            outcome.fault = self._raised(script, raised)
            if trial and any(step.op == "skip" for step in outcome.fault.script.steps):  # No script has that step.
                outcome.fault = outcome.fault.model_copy(update={"script": _as_played(script, trial.ledger)})
        else:
            if failure:
                outcome.fault = self._fault(script, trial, failure, self._suspects(trial, failure))
        for index, step in enumerate(ledger.steps):
            (outcome.refused if index in ledger.refused else outcome.ran)[step.op] += 1
        return outcome

    def explained(self, fault: Fault) -> Fault:
        """Narrows `gone` down to the tokens of one step, where those are enough."""
        if fault.check != GONE:
            return fault
        with suppress(ManagerRaised):
            script = fault.script.model_copy(update={"seed": fault.script.seed - 1})
            trial = Trial(self.bench, script, Outcome(), checks_at_rest=False)
            if failure := trial.failure(GONE):
                place, origin = (failure.index, failure.seq), explaining.origins(trial.ledger)
                suspects = self._suspects(trial, failure)
                for number in sorted({origin[name] for name in suspects}):
                    blamed = {name for name in suspects if origin[name] == number}
                    if trial.gone(place, blamed) == failure:
                        return self._fault(script, trial, failure, blamed)
        return fault

    def _suspects(self, trial: Trial, failure: Failure) -> set[int]:
        if failure.check == INTACT:
            return set()
        place = failure.index, failure.seq
        return trial.not_held(place) if failure.check == GONE else set(trial.ledger.removed[failure.index])

    def _fault(self, script: Script, trial: Trial, failure: Failure, blamed: set[int]) -> Fault:
        ledger = Ledger.of(self.rules, trial.ledger.steps[: failure.index + 1], trial.ledger.refused)
        return Fault(
            check=failure.check,
            cause=explaining.cause(ledger, failure, blamed),
            script=_as_played(script, ledger),
            code=explaining.code(self.write_steps, ledger, failure, blamed, self.bench.usable_ids),
            timeline=explaining.timeline(ledger, blamed, f"not {failure.check}"),
        )

    def _raised(self, script: Script, raised: ManagerRaised) -> Fault:
        ledger = raised.ledger
        played = _as_played(script, ledger).with_steps([*ledger.steps, raised.step])
        shown = Ledger.of(self.rules, ())
        for index, step in enumerate(played.steps):
            shown.record(step, is_refused=index in ledger.refused or index == len(ledger.steps))
        shown.refused.discard(len(ledger.steps))
        return Fault(
            check=EXCEPTION,
            kind=raised.kind,
            cause=f"In step {len(played.steps)}, `{raised.step.op}` raised {raised.error_line}",
            script=played,
            code=explaining.code(self.write_steps, shown, None, (), self.bench.usable_ids),
            timeline=explaining.timeline(shown, (), "raised"),
        )


def _as_played(script: Script, ledger: Ledger) -> Script:
    return script.model_copy(update={"steps": tuple(ledger.steps), "refused": tuple(sorted(ledger.refused))})
