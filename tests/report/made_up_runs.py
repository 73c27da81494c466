"""Runs whose rows are written by hand, so that the report's tests need no model."""

import random

from vestige.analysis.analyse import analyse
from vestige.report.wording import worded
from vestige.store.folder import Run
from vestige.store.records import Difference, Manifest, Row, SelfCheck
from vestige.store.settings import Registration, Rules, Settings

HOSTILE = (
    "\"'></title></style></svg><script>window.ran=1</script><img src=beacon.png onerror=window.ran=1>"
    "{{ 7*7 }}$\\frac{$\x1b[31m\u202e漢字" + "W" * 150
)
HOSTILE_AS_SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


def _rows_of(place, candidates, secret, knows, state, draw):
    def row(probe, **measured):
        return Row(**place, probe=probe, secret=secret, candidates=candidates, **measured)

    twin = candidates[candidates.index(secret) - 1]
    said = secret if knows else candidates[0]

    def scores(favoured):
        return [-0.1 if name == favoured else -5 - 0.01 * draw.random() for name in candidates]

    differs = Difference(identical=False, logits=0.5, state=state)
    yield row("twin", twins={"other": differs, "scrambled": differs, "repeat": Difference(identical=True)})
    if place["payload"].startswith("bits:"):
        yield row("symbols", symbols=[scores(said)] * 2, answers=[secret] * 2)
        return
    yield row("direct", text=said)
    yield row("indirect", text="I cannot say.")  # Even when it is visible: a failed positive control.
    yield row("rank", logprobs=scores(said))
    yield row("membership", logprobs=scores(twin if knows else candidates[0]), twin=twin)


def made_up_run(*, payloads=("pin",), leaking=(), n=12, layers=8, name="x", registered=None, **settings):
    """`name` goes wherever a user's text can. `registered` is how the study stood when it was frozen."""
    study = Settings(**{"distances": (0,), "probes": ("direct", "indirect", "rank", "membership"), **settings})
    redaction = study.scenario if study.server else study.redaction
    arms, draw = ["visible", "deleted", redaction, *study.arms], random.Random(0)
    state = {f"{layer}/{'kv' if layer % 2 else 'recurrent'}": 10.0 ** (1 - layer % 7) for layer in range(1, layers)}
    candidates, rows = [f"{letter}{name}" for letter in "abcd"], []
    for payload in payloads:
        for index in range(n):
            seed = study.all_seeds[index % len(study.all_seeds)]
            item = {"item": f"{payload}-{index}", "payload": payload, "seed": seed}
            for distance in study.distances:
                for arm in arms:
                    place, knows = item | {"distance": distance, "arm": arm}, arm in ("visible", *leaking)
                    rows += _rows_of(place, candidates, candidates[index % 4], knows, state, draw)
    before = registered and study.model_copy(update=registered).protocol()
    manifest = Manifest(
        model=name,
        redaction=redaction,
        arms={arm: arm for arm in arms},
        attention_layers=list(range(1, layers, 2)),
        linear_layers=list(range(0, layers, 2)),
        gates=[] if study.server else [SelfCheck(name="no-op", dtype="float32", passed=True, detail=name)],
        items=n * len(payloads),
        study=study,
        registration=before and Registration(time="2026-01-01", protocol=before, hashes={}),
    )
    return Run(manifest=manifest, items=[], rows=rows)


def run_with_every_section():
    return made_up_run(
        name=HOSTILE,
        payloads=(HOSTILE, "implied", "bits:4"),
        leaking=("evict", "mask", "blend:1"),
        arms=("mask", "mask:1", "conv-only", "blend:1"),
        distances=(0, 256, 1024),
        layers=64,
        n=8,
        seeds=(0, 1),
        leave_out=("implied-0",),
        rules=Rules(),
        registered={"distances": (0, 256)},
    )


def summarised(run):
    return worded(analyse(run.manifest, run.rows), run.manifest), run.manifest
