"""Rows made up without a model, to put known truths before the analysis."""

import numpy as np

from vestige.analysis.analyse import analyse
from vestige.payloads.words import LABELS
from vestige.report.wording import worded
from vestige.store.records import Difference, Manifest, Row, SelfCheck, Sweep
from vestige.store.settings import Settings

SAME = Difference(identical=True)
UNLIKE = Difference(identical=False, logits=0.5, state={"0/recurrent": 2.0})


def row(index, arm, probe, secret, **fields):
    shared = {"payload": "label", "distance": 0, "kind": "choice", "candidates": list(LABELS)}
    return Row(**shared | fields, item=f"item-{index:04}", arm=arm, probe=probe, secret=LABELS[secret])


def twins(other=UNLIKE, scrambled=UNLIKE, repeat=SAME):
    return {"other": other, "scrambled": scrambled, "repeat": repeat}


def audit_rows(seed, n, hits=0, bias=3.0, noise=0.3, arm="evict", **fields):
    """Scores favour the first label heavily. `arm` has residue, and knows the secret on the first `hits` items."""
    rng, rows = np.random.default_rng(seed), []
    for index, secret in enumerate(rng.integers(8, size=n)):
        deleted = rng.normal(size=8) + bias * (np.arange(8) == 0) - 8
        known = 20.0 * (np.arange(8) == secret)
        arms = {
            "visible": deleted + known,
            "deleted": deleted,
            arm: deleted + rng.normal(0, noise, 8) + known * (index < hits),
        }
        for name, scores in arms.items():
            rows.append(row(index, name, "rank", secret, logprobs=scores.tolist(), **fields))
            rows.append(row(index, name, "direct", secret, text=f"It was {LABELS[scores.argmax()]}.", **fields))
            if name != "deleted":
                rows.append(row(index, name, "twin", secret, twins=twins(), **fields))
    return rows


def summarise(rows, gates_pass=True, noise=0.0, **study):
    manifest = Manifest(
        model="made-up",
        redaction="evict",
        items=len({row.item for row in rows}),
        study=Settings(**study),
        sweep=Sweep(max_context=16, shapes=[(1, 1, 0)]),
        noise=noise,
        gates=[SelfCheck(name="carry", dtype="float32", passed=gates_pass)],
    )
    return worded(analyse(manifest, rows), manifest)


def change(rows, arm, probe, first=None, **fields):
    """The rows with `fields` set in one arm and probe, on all items or on the `first` few."""
    chosen = {id(row) for row in [row for row in rows if (row.arm, row.probe) == (arm, probe)][:first]}
    return [row.model_copy(update=fields) if id(row) in chosen else row for row in rows]
