"""Plays steps on a new instance of a manager. No two instances are ever alive at once."""

import gc
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vestige.core.function import is_out_of_memory
from vestige.errors import VestigeError
from vestige.fuzzing.manager.ledger import Held, Ledger, Rules
from vestige.fuzzing.manager.steps import appended, appending, numbers_of
from vestige.fuzzing.manager.tokens import Ids
from vestige.fuzzing.script import Step

Place = tuple[int, int]
"""Where logits were returned: a step's index, and a sequence."""
Watcher = Callable[[Any, Ledger], None]
"""Is shown the manager when it is new, and after each step."""


@dataclass
class Play:
    ledger: Ledger
    logits: dict[Place, Tensor] = field(default_factory=dict)
    """Each is [1, vocabulary], on the CPU."""

    def held(self, place: Place) -> Held:
        return self.ledger.history[place[0]][place[1]]


class ManagerRaised(Exception):
    """It holds text alone: the error's traceback would keep the manager alive."""

    def __init__(self, ledger: Ledger, step: Step, kind: str, error_line: str) -> None:
        self.ledger, self.step, self.kind, self.error_line = ledger, step, kind, error_line


def error_line(error: BaseException) -> str:
    """The error, and the last line of the manager's own file that it passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {str(error)[:500]}".removesuffix(": ") + where


def _is_refusal(result: object) -> bool:
    return isinstance(result, bool | np.bool_) and not result


class Player:
    def __init__(self, make: Any, name: str, model: Any, rules: Rules, vocabulary: int) -> None:
        self.make, self.name, self.model, self.rules, self.vocabulary = make, name, model, rules, vocabulary
        self.seconds = 0.0
        """Inside the manager."""
        self._made = 0
        self._last: Callable[[], object] = lambda: None

    def timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        try:
            with torch.no_grad():
                return function(*arguments)
        finally:
            self.seconds += time.perf_counter() - began

    def _new_manager(self) -> Any:
        if self._last() is not None:  # It is in a cycle, and may yet delete files that the next one makes.
            gc.collect()
        problem = "cannot be made twice, and each play needs a new one" if self._made else "cannot be made"
        try:
            manager = self.timed(self.make, self.model)
        except (Exception, SystemExit) as error:
            raise VestigeError(f"{self.name} {problem}: {self.name}(model) raised {error_line(error)}") from error
        if manager is self._last():
            raise VestigeError(f"{self.name} {problem}: {self.name}(model) returned the same object again")
        self._made += 1
        self._last = weakref.ref(manager) if hasattr(manager, "__weakref__") else lambda: None
        return manager

    def _as_logits(self, value: Any, op: str) -> Tensor:
        """A copy, since the manager may write to its buffer again."""
        shape = tuple(getattr(value, "shape", (len(value),) if isinstance(value, list) else ()))
        if shape[-1:] != (self.vocabulary,) or set(shape[:-1]) - {1}:
            found = f"shape {list(shape)}" if shape else type(value).__name__
            raise VestigeError(
                f"{self.name}.{op} must return the logits after the last token, of shape [{self.vocabulary}] or "
                f"[1, {self.vocabulary}], and returned {found}"
            )
        if isinstance(value, Tensor):
            # The copy waits for the device, and so for the manager's own work.
            logits: Tensor = self.timed(lambda: value.detach().to("cpu", copy=True))
        else:
            is_numpy = isinstance(value, np.ndarray | list)
            logits = torch.from_numpy(np.array(value if is_numpy else self.timed(value.tolist), dtype=np.float64))
        return logits.double().reshape(1, -1)

    def _logits_by_seq(self, step: Step, result: Any) -> dict[int, Tensor]:
        if step.op == "append":
            return {step.seq: self._as_logits(result, step.op)}
        if not isinstance(result, Mapping) or not all(seq in result for seq in appended(step)):
            raise VestigeError(f"{self.name}.batch must return a dict with the logits of each of its sequences")
        return {seq: self._as_logits(result[seq], step.op) for seq in appended(step)}

    def _call(self, manager: Any, ledger: Ledger, step: Step, *arguments: Any) -> Any:
        try:
            return self.timed(getattr(manager, step.op), *arguments)
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise VestigeError(f"{self.name}.{step.op} ran out of memory. Lower --max-context") from error
            raised = ManagerRaised(ledger, step, f"{step.op}: {type(error).__name__}", error_line(error))
        raise raised

    def play(self, steps: Iterable[Step], ids: Ids, watch: Watcher = lambda manager, ledger: None) -> Play:
        """Raises `ManagerRaised` if the manager does."""
        manager, play, handles = self._new_manager(), Play(Ledger(self.rules)), dict[int, object]()
        ledger = play.ledger
        watch(manager, ledger)
        for step in ledger.playable(steps):
            result = self._call(manager, ledger, step, *arguments_of(step, ids, handles))
            is_refused = _is_refusal(result)
            if step.op == "save" and not is_refused:
                handles[step.args["handle"]] = result
            if step.op in ("append", "batch") and not is_refused:
                play.logits |= {(len(ledger.steps), seq): one for seq, one in self._logits_by_seq(step, result).items()}
            ledger.record(step, is_refused=is_refused)
            watch(manager, ledger)
        return play

    def fresh(self, held: Held, ids: Ids) -> Tensor | None:
        """The logits of a new manager that is given only these tokens. None if it refuses."""
        manager, ledger, result = self._new_manager(), Ledger(self.rules), None
        for step in fresh_steps(held):
            result = self._call(manager, ledger, step, *arguments_of(step, ids, {}))
            if _is_refusal(result):
                return None
            ledger.record(step)
        return self._as_logits(result, "append")


def fresh_steps(held: Held) -> list[Step]:
    """One append; or, if there are gaps, one for each run of tokens with a `skip` before it."""
    steps, start = [], 0
    for stop in range(1, len(held.tokens) + 1):
        gap = held.positions[stop] - held.positions[stop - 1] - 1 if stop < len(held.tokens) else None
        if gap != 0:
            steps.append(appending("append", {0: held.tokens[start:stop]}))
            steps += [Step(op="skip", args={"count": gap})] * bool(gap)
            start = stop
    return steps


def arguments_of(step: Step, ids: Ids, handles: dict[int, object]) -> tuple[object, ...]:
    tokens = {seq: [ids[name] for name in names] for seq, names in appended(step).items()}
    match step.op:
        case "batch":
            return (tokens,)
        case "append":
            return step.seq, tokens[step.seq]
        case "save":
            return (step.seq,)
        case "restore":
            return step.seq, handles[step.args["handle"]]
    return step.seq, *numbers_of(step)
