"""Makes a failing script as small as it can, in a limited number of attempts."""

from collections.abc import Iterator
from itertools import chain

from vestige.fuzzing.records import Fault
from vestige.fuzzing.script import Script
from vestige.fuzzing.target import Target


def with_fewer_steps(script: Script) -> Iterator[Script]:
    """Without one sequence, without one operation, and without each step, from the last."""
    steps = script.steps
    for seq in sorted({step.seq for step in steps}, reverse=True):
        yield script.with_steps(step for step in steps if step.seq != seq)
    for op in sorted({step.op for step in steps}):
        yield script.with_steps(step for step in steps if step.op != op)
    for index in reversed(range(len(steps))):
        yield script.with_steps(steps[:index] + steps[index + 1 :])


def with_smaller_number(script: Script, name: str, least: int = 1) -> Iterator[Script]:
    """For `Target.smaller`: lowers the argument `name` of each step that has it."""
    for index, step in enumerate(script.steps):
        size = step.args.get(name, least)
        for smaller in dict.fromkeys((least, size // 2, size - size // 8, size - 1)):
            if least <= smaller < size:
                yield script.with_step(index, step.with_args(**{name: smaller}))


def _key(script: Script) -> str:
    return script.model_dump_json(include={"steps"})


def shrink(target: Target, fault: Fault) -> tuple[list[Fault], int]:
    """Ever smaller faults like this one, beginning with itself; and the number of attempts."""
    found, tried = [fault], {_key(fault.script)}
    attempts, start = 0, 0
    while attempts < target.shrink_attempts:
        script = found[-1].script
        candidates = list(enumerate(chain(with_fewer_steps(script), target.smaller(script))))
        # What failed to help before the last success seldom helps after it, so it comes last.
        for index, candidate in candidates[start:] + candidates[:start]:
            if not candidate.steps or _key(candidate) in tried or attempts == target.shrink_attempts:
                continue
            tried.add(_key(candidate))
            attempts += 1
            # Fresh tokens, or a cache that outlives a play would answer from the attempt before.
            smaller = target.check(candidate.model_copy(update={"seed": fault.script.seed + attempts}), fault).fault
            if smaller and (smaller.check, smaller.kind) == (fault.check, fault.kind):
                found.append(smaller)
                start = index
                break
        else:
            break
    return found, attempts
