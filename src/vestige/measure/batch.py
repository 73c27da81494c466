"""Every row of one batch of items: distances in turn, arms from a shared reading, probes from each arm."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from vestige.arms.builtin import Arm
from vestige.arms.reading import Passage, Reading
from vestige.engine.reader import Reader
from vestige.engine.state import State
from vestige.items.prompts import Prompter
from vestige.items.trials import Trial
from vestige.probes import answers
from vestige.probes.panel import Panel
from vestige.probes.search import search
from vestige.probes.sketch import sketches
from vestige.probes.twin import VARIANTS, twin
from vestige.runs.records import FreshComparison, Row
from vestige.study.study import Study

Fresh = Callable[[Panel, str, int], FreshComparison | None]
"""Compares one context of an arm with a fresh prefill, if that is called for."""


def read(reader: Reader, trials: list[Trial], variant: str = "planted", original: Reading | None = None) -> Reading:
    spans = [trial.spans["planted" if variant == "repeat" else variant] for trial in trials]
    passages = [Passage(t.prefix, span, t.distractor, t.filler) for t, span in zip(trials, spans, strict=True)]
    return Reading(reader, passages, original)


def measure_batch(
    study: Study, reader: Reader, prompter: Prompter, arms: dict[str, Arm], trials: list[Trial], rows: int, fresh: Fresh
) -> Iterator[Row]:
    """At most `rows` contexts share a call, or one arm's if that is more."""
    planted = read(reader, trials)
    twins = {variant: read(reader, trials, variant, planted) for variant in VARIANTS}
    probes, limit, names = study.probes, study.max_new_tokens, list(arms)
    together = max(1, rows // len(trials))

    def build(arm: str, variant: str) -> State:
        return arms[arm].build(twins[variant])

    def measure_arms(group: list[str], distance: int) -> Iterator[Row]:
        panel = Panel(reader, prompter, trials, distance, {arm: arms[arm].build(planted) for arm in group})
        yield from answers.main_question(panel, probes, limit)
        yield from answers.retained(panel, limit)
        if "indirect" in probes:
            yield from answers.indirect(panel, limit)
        if "rank" in probes:
            yield from answers.symbols(panel)
        if "membership" in probes:
            yield from answers.membership(replace(panel, arms={arm: build(arm, "other") for arm in group}))
        for arm in group:
            if "twin" in probes and arm != "deleted":
                yield from twin(panel, arm, partial(build, arm), partial(fresh, panel, arm))
            if "search" in probes:
                yield from search(panel, arm, planted.deleted)
            if "reader" in probes:
                yield from sketches(panel, arm, build(arm, "other"))

    for distance in study.all_distances:
        for reading in (planted, *twins.values()):
            reading.distance = distance
        for first in range(0, len(names), together):
            yield from measure_arms(names[first : first + together], distance)
