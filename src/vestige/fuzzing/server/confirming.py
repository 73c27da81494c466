"""Decides whether a suspicion is a fault, by playing its script again on fresh tokens."""

from dataclasses import replace

from vestige.fuzzing.script import Script
from vestige.fuzzing.server import checking
from vestige.fuzzing.server.checking import Suspicion
from vestige.fuzzing.server.trial import OFTEN_CHANCE, Bench, Trial


def recurs(bench: Bench, script: Script, found: Suspicion, times: int, misses: int) -> bool:
    """Whether it comes back `times` more, before it has stayed away more than `misses` times."""
    while times and misses >= 0:
        again = Trial(bench, script).suspicion("all" if found.wanders else found.call.index, found.check)
        is_back = again is not None and (
            bench.is_gross(again) if found.wanders else again.call.index == found.call.index
        )
        times, misses = times - is_back, misses - (not is_back)
    return not times


def confirmed(trial: Trial, found: Suspicion) -> tuple[Script, Suspicion] | None:
    """The script that shows it, and what was seen there. The likelier it is to be rounding, the more it takes."""
    bench, (script, shown) = trial.bench, trial.cut(found)
    # Now and then, rounding moves a score far.
    times, misses = (8, 0) if found.check in OFTEN_CHANCE else (2, 3) if bench.is_gross(found) else (4, 2)
    if found.check == checking.NAN or recurs(bench, script, found, times, misses):
        return script, shown
    wandering = replace(found, wanders=True)
    if bench.is_gross(found) and found.check != checking.CRASH and recurs(bench, trial.script, wandering, 2, 1):
        return trial.script, wandering
    return None
