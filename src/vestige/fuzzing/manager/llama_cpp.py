"""`vestige fuzz llama.cpp`: the library's own memory calls, behind the contract of a cache manager."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import llama_cpp as llama

from vestige.backends.llama_cpp.child import Child, LibraryError
from vestige.backends.llama_cpp.engine import LlamaCppEngine
from vestige.errors import VestigeError
from vestige.fuzzing.manager.application import MOST_OPEN
from vestige.fuzzing.manager.explaining import slices
from vestige.fuzzing.manager.player import arguments_of
from vestige.fuzzing.manager.steps import appended
from vestige.fuzzing.manager.target import DEFAULT_MAX_CONTEXT, ManagerTarget
from vestige.fuzzing.records import About
from vestige.fuzzing.script import Step

_ROLLBACK_DEPTH = 8
_FROM_THE_ENGINE = ("type_k", "type_v", "flash_attn_type", "n_threads", "n_threads_batch")
_ROPE_IN_SECTIONS = (8, 40)
"""M-RoPE and its interleaved form. Only with these may a batch jump over positions."""
_NOTES = [
    "truncate is seq_rm of a tail, erase is seq_rm of a range (and seq_add, if the model can shift), fork is seq_cp, "
    "and close is seq_rm of all, or seq_keep of the only other sequence",
    "`gone` at rest is not checked: the library does not show the cells that it has freed",
]


class Memory:
    """The calls that an application makes. `call` takes a function's name and its arguments after the first."""

    def __init__(self, call: Callable[..., Any], model: object) -> None:
        self._call = call
        self._positions: dict[int, list[int]] = {}
        """Of each sequence's tokens, and then of its next one."""
        call("llama_init_from_model")

    def batch(self, tokens_by_seq: dict[int, list[int]]) -> dict[int, Any]:
        entries = []
        for seq, tokens in tokens_by_seq.items():
            positions = self._positions.setdefault(seq, [0])
            entries += [(seq, token, positions[-1] + at, at == len(tokens) - 1) for at, token in enumerate(tokens)]
            positions += range(positions[-1] + 1, positions[-1] + 1 + len(tokens))
        return dict(zip(tokens_by_seq, self._call("llama_decode", entries), strict=True))

    def append(self, seq: int, tokens: list[int]) -> Any:
        return self.batch({seq: tokens})[seq]

    def close(self, seq: int) -> None:
        del self._positions[seq]
        if len(self._positions) == 1 and seq % 2:
            self._call("llama_memory_seq_keep", *self._positions)
        else:
            self._call("llama_memory_seq_rm", seq, -1, -1)

    def truncate(self, seq: int, length: int) -> bool:
        if not self._call("llama_memory_seq_rm", seq, self._positions[seq][length], -1):
            return False
        del self._positions[seq][length + 1 :]
        return True

    def fork(self, seq: int, new: int, length: int) -> None:
        positions = self._positions[seq]
        self._call("llama_memory_seq_cp", seq, new, -1, positions[length] if length < len(positions) - 1 else -1)
        self._positions[new] = positions[: length + 1]

    def save(self, seq: int) -> tuple[Any, list[int]]:
        return self._call("llama_state_seq_get_data", seq), list(self._positions[seq])

    def restore(self, seq: int, handle: tuple[Any, list[int]]) -> None:
        self._call("llama_state_seq_set_data", seq, handle[0])
        self._positions[seq] = list(handle[1])

    def _remove(self, seq: int, start: int, stop: int) -> bool:
        """A tail is `truncate`'s, so that a fault of rollback is not taken for one of this call."""
        positions = self._positions[seq]
        return stop < len(positions) - 1 and self._call("llama_memory_seq_rm", seq, positions[start], positions[stop])


class ShiftingMemory(Memory):
    def erase(self, seq: int, start: int, stop: int) -> bool:
        if not self._remove(seq, start, stop):
            return False
        self._call("llama_memory_seq_add", seq, stop, -1, start - stop)
        del self._positions[seq][start - stop :]
        return True


class MemoryWithGaps(Memory):
    def erase(self, seq: int, start: int, stop: int) -> bool:
        if not self._remove(seq, start, stop):
            return False
        del self._positions[seq][start:stop]
        return True

    def skip(self, seq: int, count: int) -> None:
        self._positions[seq][-1] += count


def _as_written(name: str, arguments: Sequence[Any], saves: int) -> str:
    match name:
        case "llama_decode":
            rows = ((seq, list(entries)) for seq, entries in groupby(arguments[0], lambda entry: entry[0]))
            texts = (f"(seq={seq}, pos={row[0][2]}, {slices(entry[1] for entry in row)})" for seq, row in rows)
            return f"{name}(ctx, [{', '.join(texts)}])"
        case "llama_state_seq_get_data":
            return f"{name}(ctx, saved_{saves}, size, {arguments[0]})"
        case "llama_state_seq_set_data":
            return f"{name}(ctx, saved_{arguments[1]}, size, {arguments[0]})"
    return f"{name}(memory, {', '.join(map(str, arguments))})"


def _library_calls(
    kind: type, fields: str, steps: Sequence[Step], refused: Collection[int], result: str = "", row: int = 0
) -> list[str]:
    """Plays the steps with a `call` that only writes down what it is asked."""
    lines, handles = list[str](), dict[int, object]()

    def write(name: str, *arguments: Any) -> Any:
        if name == "llama_init_from_model":
            return lines.extend([f"ctx = {name}(model, params)  # {fields}", "memory = llama_get_memory(ctx)"])
        is_refused = name == "llama_memory_seq_rm" and index in refused
        lines.append(_as_written(name, arguments, len(handles)) + "  # Returns false." * is_refused)
        answers = {"llama_decode": appended(step), "llama_state_seq_get_data": len(handles)}
        return answers.get(name, not is_refused)

    memory = kind(write, None)
    for index, step in enumerate(steps):  # noqa: B007
        names = {name: name for names in appended(step).values() for name in names}
        returned = getattr(memory, step.op)(*arguments_of(step, names, handles))
        if step.op == "save":
            handles[step.args["handle"]] = returned
    if result:
        tokens = appended(steps[-1])
        ends = dict(zip(tokens, accumulate(map(len, tokens.values())), strict=True))
        lines.append(f"{result}llama_get_logits_ith(ctx, {ends[row] - 1})")
    return lines


def library_target(
    engine: LlamaCppEngine, on_gpu: bool, about: About, max_context: int | None, stack: ExitStack
) -> ManagerTarget:
    room = MOST_OPEN * min(max_context or DEFAULT_MAX_CONTEXT, engine.options.n_ctx)
    shown = {"n_seq_max": MOST_OPEN, "kv_unified": True}
    if hasattr(engine.options, "n_rs_seq"):  # Older builds cannot roll back.
        shown["n_rs_seq"] = _ROLLBACK_DEPTH
    fields = {name: getattr(engine.options, name) for name in _FROM_THE_ENGINE} | {"n_ctx": room, "n_batch": room}
    child = stack.enter_context(closing(Child(engine.path, fields | shown, on_gpu=on_gpu)))
    try:
        child.call("llama_init_from_model")
        can_shift = child.call("llama_memory_can_shift")
    except LibraryError as error:
        raise VestigeError(f"{error}. Lower --max-context") from error
    can_skip = llama.llama_model_rope_type(engine.model) in _ROPE_IN_SECTIONS
    kind = ShiftingMemory if can_shift else MemoryWithGaps if can_skip else Memory

    setup = about.setup | {"llama-cpp-python": engine.version}
    target = ManagerTarget(
        kind, partial(kind, child.call), engine, about.model_copy(update={"setup": setup, "notes": _NOTES}), max_context
    )
    target.checks_at_rest, target.name = False, "llama.cpp"
    target.write_steps = partial(_library_calls, kind, ", ".join(f"{name}={value}" for name, value in shown.items()))
    return target
