"""The audit that users run: a few codes under one redaction, with the default probes, twins and the sweep."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from workload import timed

from vestige.auditing.pipeline import Pipeline
from vestige.auditing.run import Result, run
from vestige.study.materials import gather
from vestige.study.study import make_study

CHECKPOINT = f"{Path(__file__).parents[1]}/examples/checkpoint.py:redact"


@dataclass
class UserAudit:
    before_sweep: float
    """Seconds, set-up and the report included."""
    sweep: float
    source: Pipeline
    result: Result

    def item_tokens(self) -> int:
        """Each context once and its filler twice, and what the probes read. A replay adds its twins and its tail."""
        settings, total = self.source.settings, 0
        for rendered in self.source.items.values():
            probed = sum(probe.tokens(rendered, settings.max_new_tokens) for probe in self.source.probes)
            total += len(rendered.passage.tokens) + 2 * max(settings.distances)
            total += len(self.source.arms) * len(settings.distances) * probed
            start, length, tail = rendered.passage.shape
            for distance in settings.distances if self.sweep else ():
                total += 3 * (length + 2 * (tail + distance)) + start + tail + distance
        return total

    def sweep_tokens(self) -> int:
        """At each shape: two twins read the span and the tail, both replay the tail, and a fresh prefill follows."""
        sweep = self.result.summary.sweep
        shapes = sweep.shapes if sweep else []
        return sum(2 * shape[0] + 2 * sum(shape[1::2]) + 5 * sum(shape[2::2]) for shape in shapes)


def audit(model, tokenizer, redaction: str, **settings) -> UserAudit:
    sweep_seconds = 0.0

    class Timed(Pipeline):
        def sweep(self, advance):
            nonlocal sweep_seconds
            sweep_seconds, found = timed(lambda: Pipeline.sweep(self, advance))
            return found

    def work():
        given = {"model": "benchmark", "payloads": "code", "n": 8, "redaction": redaction, "out": Path(scratch) / "run"}
        study = make_study(None, given | settings)
        materials = gather(study)
        source = Timed(study, materials, model, tokenizer)
        return source, run(study, materials, source, None, Console(quiet=True))

    with tempfile.TemporaryDirectory() as scratch:
        seconds, (source, result) = timed(work)
    return UserAudit(seconds - sweep_seconds, sweep_seconds, source, result)
