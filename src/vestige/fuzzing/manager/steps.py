"""The steps of a manager's script.

A script names tokens by number, from 0, and each play gives the numbers their ids. Two steps that name the same number
append the same token, which is how chats share an opening.
"""

from collections.abc import Iterable, Mapping
from itertools import chain, groupby
from typing import Annotated, Any

from pydantic import Field, StrictInt, TypeAdapter, ValidationError

from vestige import limits
from vestige.errors import VestigeError, unknown
from vestige.fuzzing.script import Script, Step

DIALECT = "manager"
PROBE = "probe"
"""The last step of a drawn script. It stands for an append to each sequence that is then open."""

_Number = Annotated[StrictInt, Field(ge=0, le=limits.DISTANCE)]
_Runs = Annotated[list[tuple[_Number, _Number]], Field(min_length=1, max_length=limits.SCRIPT_STEPS)]
ARGUMENTS: dict[str, dict[str, Any]] = {
    "append": {"tokens": _Runs},
    "close": {},
    "forget": {},
    "truncate": {"length": _Number},
    "erase": {"start": _Number, "stop": _Number},
    "fork": {"new": _Number, "length": _Number},
    "save": {"handle": _Number},
    "restore": {"handle": _Number},
    "batch": {"tokens": Annotated[dict[Annotated[str, Field(pattern=r"^[0-9]{1,6}$")], _Runs], Field(min_length=1)]},
}
"""Of each operation's step, beside `seq`."""


def as_runs(names: Iterable[int]) -> list[list[int]]:
    """As [start, stop] pairs."""
    runs = ([name for _, name in run] for _, run in groupby(enumerate(names), lambda pair: pair[1] - pair[0]))
    return [[run[0], run[-1] + 1] for run in runs]


def appending(op: str, names_by_seq: Mapping[int, Iterable[int]]) -> Step:
    """An `append` to one sequence, or a `batch`."""
    runs = {str(seq): as_runs(names) for seq, names in names_by_seq.items()}
    first = next(iter(names_by_seq))
    return Step(op=op, seq=first, args={"tokens": runs if op == "batch" else runs[str(first)]})


def appended(step: Step) -> dict[int, list[int]]:
    """The tokens that a step appends, by sequence."""
    if step.op not in ("append", "batch"):
        return {}
    runs = step.args["tokens"] if step.op == "batch" else {step.seq: step.args["tokens"]}
    return {int(seq): [name for start, stop in own for name in range(start, stop)] for seq, own in runs.items()}


def acted_on(step: Step) -> list[int]:
    return list(appended(step)) or [step.seq, *([step.args["new"]] if step.op == "fork" else [])]


def require_well_formed(script: Script) -> None:
    if not script.steps:
        raise VestigeError("it has no steps")
    for number, step in enumerate(script.steps, 1):
        if step.op not in ARGUMENTS:
            raise VestigeError(f"step {number}: {unknown('operation', step.op, ARGUMENTS)}")
        wanted = ARGUMENTS[step.op]
        if step.args.keys() != wanted.keys():
            raise VestigeError(f"step {number}: `{step.op}` takes {' and '.join(wanted) or 'no arguments'}")
        for name, kind in wanted.items():
            try:
                TypeAdapter(kind).validate_python(step.args[name])
            except ValidationError as error:
                raise VestigeError(f"step {number}: {name}: {error.errors()[0]['msg']}") from error
        runs = step.args.get("tokens", [])
        runs = chain(*runs.values()) if step.op == "batch" else runs
        if sum(max(0, stop - start) for start, stop in runs) > limits.DISTANCE:
            raise VestigeError(f"step {number}: more than the limit of {limits.DISTANCE:,} tokens")


def numbers_of(step: Step) -> list[int]:
    """The arguments after `seq` of an operation that takes only numbers, in the order of its signature."""
    return [step.args[name] for name in ("new", "length", "start", "stop", "count") if name in step.args]
