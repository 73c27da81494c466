"""Scores the release gate on the redactions in `tests/zoo/`: `python benchmarks/zoo.py`."""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny  # noqa: E402
from zoo.scoring import DAMAGING, LEAKY, PLAN, REPEATED, RIGHT, STATEFUL, showing, swept  # noqa: E402

from vestige.core import shapes  # noqa: E402
from vestige.reference import BUNDLED  # noqa: E402
from vestige.report.causes import failure_text  # noqa: E402

GROUPS = {"right": (RIGHT, None), "leaky": (LEAKY | STATEFUL, "gone"), "damaging": (DAMAGING, "intact")}


@cache
def load(name: str, dtype: str, device: str):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    model = tiny.bundled.__wrapped__(name) if name in BUNDLED else tiny.build(name, len(tiny.bundled_tokenizer()))
    return model.to(device, getattr(torch, dtype))


def judge(job) -> bool:
    """Whether the sweep gives the right answer."""
    model, dtype, group, name, arguments = job
    redactions, finding = GROUPS[group]
    planned = [shape for shape in PLAN if sum(shape) <= arguments.max_context]
    # Each right redaction takes its own share of the shapes.
    planned = planned[list(redactions).index(name) % arguments.every :: arguments.every]
    planned = showing(name, planned) if arguments.skip_ahead else planned
    sweep = swept(load(model, dtype, arguments.device), redactions[name], planned, finding, REPEATED, shrink=False)
    is_right = bool(sweep.failure(finding)) if finding else not sweep.failures
    if not is_right:
        print(f"WRONG: {name} on {model}, {dtype}.", *map(failure_text, sweep.failures), flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="carrier", help="bundled models or tiny families, or `families` for all")
    parser.add_argument("--groups", default=",".join(GROUPS))
    parser.add_argument("--only", default="", help="redactions, by name")
    parser.add_argument("--dtypes", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--max-context", type=int, default=shapes.DEFAULT_MAX_CONTEXT)
    parser.add_argument("--every", type=int, default=1, help="take one shape in this many")
    parser.add_argument("--skip-ahead", action="store_true", help="to the shapes that a known fault needs")
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    models = tiny.FAMILIES if arguments.models == "families" else arguments.models.split(",")
    is_perfect, began = True, time.monotonic()
    with ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool:
        for dtype in arguments.dtypes.split(","):
            for group in arguments.groups.split(","):
                names = [name for name in GROUPS[group][0] if name in arguments.only.split(",") or not arguments.only]
                jobs = [(model, dtype, group, name, arguments) for model in models for name in names]
                # Each model stays in one process, where there are several, so that its self-checks run once.
                answers = pool.map(judge, jobs, chunksize=max(1, len(names)) if len(models) > 1 else 1)
                for model in models:
                    right, seconds = sum(islice(answers, len(names))), time.monotonic() - began
                    print(f"{model}, {dtype}, {group}: {right} of {len(names)} judged rightly, {seconds:.0f} s in")
                    is_perfect &= right == len(names)
    sys.exit(not is_perfect)


if __name__ == "__main__":
    main()
