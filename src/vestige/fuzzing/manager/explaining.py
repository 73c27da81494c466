"""A failure in plain words, as a few lines of Python, and as a timeline."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby

from vestige.fuzzing.manager.ledger import Ledger
from vestige.fuzzing.manager.player import fresh_steps
from vestige.fuzzing.manager.steps import acted_on, appended, as_runs, numbers_of
from vestige.fuzzing.manager.trial import GONE, INTACT, Failure
from vestige.fuzzing.records import Moment, Stretch
from vestige.fuzzing.script import Step
from vestige.report.text import counted

Writer = Callable[..., list[str]]
"""Writes steps as lines of code. It takes the arguments of `manager_calls` after the first."""
_LONGEST_LIST, _MOST_LABELS = 12, 3


def origins(ledger: Ledger) -> dict[int, int]:
    """The step, from 1, that first appended each token."""
    numbered = reversed(list(enumerate(ledger.steps, 1)))
    return {name: number for number, step in numbered for names in appended(step).values() for name in names}


def _listed(noun: str, numbers: Iterable[int]) -> str:
    *first, last = map(str, sorted(set(numbers)))
    return f"{noun}s {', '.join(first)} and {last}" if first else f"{noun} {last}"


def _whose(ledger: Ledger, seq: int, blamed: Collection[int]) -> str:
    origin = origins(ledger)
    source = _listed("step", (origin[name] for name in blamed))
    holders = [{own for own, held in state.items() if set(blamed) & set(held.tokens)} for state in ledger.history]
    held_at = [index for index, seqs in enumerate(holders) if seq in seqs]
    if held_at:
        op, number = ledger.steps[held_at[-1] + 1].op, held_at[-1] + 2
        if op in ("close", "forget"):
            return f"of the sequence that had its number until `{op}` in step {number}, from {source}"
        return f"from {source}, which `{op}` took out of it in step {number}"
    if others := set().union(*holders):
        return f"that only {_listed('sequence', others)} held, from {source}"
    return f"that were refused, in {source}"


def cause(ledger: Ledger, failure: Failure, blamed: Collection[int]) -> str:
    if failure.check == GONE:
        return f"Sequence {failure.seq} depends on tokens {_whose(ledger, failure.seq, blamed)}."
    number = failure.index + 1
    if failure.check == INTACT:
        if math.isnan(failure.size):
            return f"The logits of sequence {failure.seq} hold NaN in step {number}."
        length = len(ledger.history[failure.index][failure.seq].tokens)
        return (
            f"In step {number}, the logits of sequence {failure.seq} differ by {failure.size:.2g} from those of a "
            f"fresh prefill of its {counted(length, 'token')}. Rounding explains up to {failure.tolerance:.2g}."
        )
    places = ", ".join(sorted(failure.labels, key=len)[:_MOST_LABELS])
    return (
        f"After `{ledger.steps[failure.index].op}` in step {number}, what the manager keeps still depends on the "
        f"tokens that were removed from sequence {failure.seq}, in {places}."
    )


def slices(names: Iterable[int]) -> str:
    return " + ".join(f"t[{start}:{stop}]" for start, stop in as_runs(names))


def call(step: Step) -> str:
    rows = appended(step)
    if step.op == "batch":
        return f"batch({{{', '.join(f'{seq}: {slices(names)}' for seq, names in rows.items())}}})"
    rest = [slices(rows[step.seq])] if rows else [f"saved_{step.args['handle']}"] if step.op == "restore" else []
    return f"{step.op}({', '.join(map(str, [step.seq, *rest, *numbers_of(step)]))})"


def manager_calls(
    name: str, steps: Sequence[Step], refused: Collection[int] = (), result: str = "", row: int = 0
) -> list[str]:
    """`result` goes before the last call."""
    lines = [f"m = {name}(model)"]
    for index, step in enumerate(steps):
        before = f"saved_{step.args['handle']} = " if step.op == "save" else result * (index == len(steps) - 1)
        after = f"[{row}]" * (step.op == "batch" and bool(before)) + "  # Refused." * (index in refused)
        lines.append(f"{before}m.{call(step)}{after}")
    return lines


def _ids(count: int, usable: Sequence[int]) -> str:
    """Even numbers apart, so that adding 1 makes a token that is no other."""
    low, span = usable[0], min(len(usable), 1000) // 2 * 2
    if count <= _LONGEST_LIST:
        return str([low + 2 * name % span for name in range(count)])
    return f"[{low} + 2 * i % {span} for i in range({count})]"


def code(write: Writer, ledger: Ledger, failure: Failure | None, blamed: Collection[int], usable: Sequence[int]) -> str:
    """With no `failure`, the last step raised."""
    tokens, steps, refused = f"t = {_ids(ledger.token_count, usable)}", ledger.steps, ledger.refused
    if not failure:
        return "\n".join([tokens, *write(steps, refused)]) + "  # Raises."
    if failure.check == GONE:
        is_blamed = " or ".join(f"{start} <= i < {stop}" for start, stop in as_runs(sorted(blamed)))
        lines = [
            "def play(t):",
            *(f"    {line}" for line in write(steps, refused, "return ", failure.seq)),
            "",
            tokens,
            f"twin = [token + ({is_blamed}) for i, token in enumerate(t)]",
            f"assert (play(t) == play(twin)).all()  # Sequence {failure.seq} holds none of the tokens that differ.",
        ]
    elif failure.check == INTACT:
        lines = [
            tokens,
            *write(steps, refused, "found = ", failure.seq),
            "",
            *write(fresh_steps(ledger.history[failure.index][failure.seq]), (), "fresh = "),
            f"assert abs(found - fresh).max() <= {failure.tolerance:.2g}",
        ]
    else:
        lines = [tokens, *write(steps, refused), f"# What m keeps still depends on {slices(sorted(blamed))}."]
    return "\n".join(lines)


def timeline(ledger: Ledger, blamed: Collection[int], last_note: str) -> list[Moment]:
    origin, rows = origins(ledger), []
    for index, (step, state) in enumerate(zip(ledger.steps, ledger.history, strict=True)):
        holds = {
            seq: [
                Stretch(step=number, count=len(list(names)), is_blamed=is_blamed)
                for (number, is_blamed), names in groupby(held.tokens, lambda name: (origin[name], name in blamed))
            ]
            for seq, held in state.items()
        }
        note = last_note if index == len(ledger.steps) - 1 else "refused" * (index in ledger.refused)
        rows.append(Moment(call=call(step), seqs=acted_on(step), note=note, holds=holds))
    return rows
