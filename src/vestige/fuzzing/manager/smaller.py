"""Smaller scripts for the shrinker. Tokens leave the whole script at once, so that the steps still fit together."""

from collections.abc import Iterator
from itertools import groupby

from vestige.fuzzing.manager.application import MOST_OPEN
from vestige.fuzzing.manager.ledger import Ledger
from vestige.fuzzing.manager.steps import acted_on, appended, appending
from vestige.fuzzing.script import Step


def _without_tokens(ledger: Ledger, dropped: set[int]) -> Iterator[Step]:
    """The tokens that are left are numbered from 0, in the order in which they come."""
    numbers: dict[int, int] = {}
    for index, step in enumerate(ledger.steps):
        if names_by_seq := appended(step):
            left = {
                seq: [numbers.setdefault(name, len(numbers)) for name in names if name not in dropped]
                for seq, names in names_by_seq.items()
            }
            if any(left.values()):
                yield appending(step.op, {seq: names for seq, names in left.items() if names})
            continue
        places = {name: step.args[name] for name in ("length", "start", "stop") if name in step.args}
        held = ledger.before(index)[step.seq].tokens if places else ()
        yield step.with_args(**{key: sum(name not in dropped for name in held[:at]) for key, at in places.items()})


def _stretches(ledger: Ledger) -> list[list[int]]:
    """Runs of tokens that every step treats alike, longest first."""
    sets = {frozenset(held.tokens) for state in ledger.history for held in state.values()}
    sets |= {frozenset(names) for step in ledger.steps for names in appended(step).values()}
    alike = groupby(sorted(frozenset().union(*sets)), lambda name: [name in one for one in sets])
    return sorted((list(names) for _, names in alike), key=len, reverse=True)


def _fewer_tokens(ledger: Ledger) -> Iterator[set[int]]:
    stretches = _stretches(ledger)
    yield {name for stretch in stretches for name in stretch[1:]}
    yield from (set(stretch[1:]) for stretch in stretches)
    yield from map(set, stretches)
    for stretch in stretches:
        # By powers of two, so that a length at the edge of a block stays at one.
        yield from (set(stretch[-(2**power) :]) for power in reversed(range((len(stretch) - 1).bit_length())))


def _joined_appends(steps: list[Step]) -> Iterator[list[Step]]:
    for index, (first, second) in enumerate(zip(steps, steps[1:], strict=False)):
        if first.op == second.op == "append" and first.seq == second.seq:
            joined = appending("append", {first.seq: appended(first)[first.seq] + appended(second)[first.seq]})
            yield [*steps[:index], joined, *steps[index + 2 :]]


def _simpler_steps(ledger: Ledger) -> Iterator[list[Step]]:
    """Appends in place of a batch, a fork or a restore; and a batch with one row less."""
    for index, step in enumerate(ledger.steps):
        before, after, rows = ledger.steps[:index], ledger.steps[index + 1 :], appended(step)
        if step.op == "batch":
            yield [*before, *(appending("append", {seq: names}) for seq, names in rows.items()), *after]
            for seq in rows if len(rows) > 1 else ():
                yield [*before, appending("batch", {own: rows[own] for own in rows if own != seq}), *after]
        elif step.op in ("fork", "restore") and index not in ledger.refused:
            seq = acted_on(step)[-1]
            if seq not in ledger.before(index):
                yield [*before, appending("append", {seq: ledger.history[index][seq].tokens}), *after]


def _moved(step: Step, numbers: dict[int, int]) -> Step:
    """To other sequences."""
    if rows := appended(step):
        return appending(step.op, {numbers.get(seq, seq): names for seq, names in rows.items()})
    moved = step.model_copy(update={"seq": numbers.get(step.seq, step.seq)})
    return moved.with_args(new=numbers.get(step.args["new"], step.args["new"])) if step.op == "fork" else moved


def _without_reuse(steps: list[Step]) -> Iterator[list[Step]]:
    """A sequence stays open, and the one that took its number gets another."""
    used = {seq for step in steps for seq in acted_on(step)}
    unused = min(set(range(len(used) + 1)) - used)
    for index, step in enumerate(steps):
        if step.op in ("close", "forget") and unused < MOST_OPEN:
            yield [*steps[:index], *(_moved(later, {step.seq: unused}) for later in steps[index + 1 :])]


def _renumbered(steps: list[Step]) -> list[Step]:
    numbers = {seq: number for number, seq in enumerate(dict.fromkeys(seq for one in steps for seq in acted_on(one)))}
    saves = {handle: at for at, handle in enumerate(step.args["handle"] for step in steps if step.op == "save")}
    moved = (_moved(step, numbers) for step in steps)
    return [step.with_args(handle=saves[step.args["handle"]]) if "handle" in step.args else step for step in moved]


def smaller_steps(ledger: Ledger) -> Iterator[list[Step]]:
    yield from _simpler_steps(ledger)
    yield from _without_reuse(ledger.steps)
    yield from _joined_appends(ledger.steps)
    yield from (list(_without_tokens(ledger, dropped)) for dropped in _fewer_tokens(ledger))
    yield _renumbered(ledger.steps)
    yield list(_without_tokens(ledger, set()))
