"""`vestige fuzz`: its speed and memory, the scripts that each wrong manager takes, and its shrinker's plays.

python benchmarks/fuzz.py speed            the default run of examples/cache_manager.py on the reference model
python benchmarks/fuzz.py gpu              that manager and `context`, at Qwen3.8-27B's shape in bf16
python benchmarks/fuzz.py zoo --seeds 20   the managers in tests/fuzzing, on a hybrid of two layers
python benchmarks/fuzz.py hypothesis       plays to shrink a failure, against Hypothesis on the same generator
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from vestige.fuzzing.opening import opened
from vestige.fuzzing.options import Options
from vestige.fuzzing.search import Search
from vestige.fuzzing.shrinking import shrink

ROOT = Path(__file__).parents[1]
EXAMPLE = f"{ROOT}/examples/cache_manager.py:Manager"
sys.path += [str(ROOT / "tests"), str(ROOT / "tests/fuzzing")]


def report(part: str, **figures) -> None:
    rounded = {name: round(value, 2) if isinstance(value, float) else value for name, value in figures.items()}
    print(part, json.dumps(rounded), flush=True)


def megabytes() -> int:
    return (torch.cuda.memory_allocated() or psutil.Process().memory_info().rss) // 2**20


def timed_run(name: str, scripts: int, model=None, most_seconds: float = float("inf"), warm_up: int = 0) -> None:
    with opened(Options(target=name), model=model) as target:
        for number in range(warm_up):  # Kernels compile on first use.
            Search(target, 1).run(number)
        search, memory, inside_before = Search(target, 0), [], target.seconds
        began, cpu_began = time.perf_counter(), time.process_time()
        for number in range(scripts):
            search.run(number)
            memory.append(megabytes())
            if time.perf_counter() - began > most_seconds:
                break
        seconds, found = time.perf_counter() - began, search.concluded()
    report(
        Path(name).name,
        **found.coverage.model_dump(exclude={"ran", "refused"}),
        faults=[f"{group.fault.cause}\n{group.fault.code}" for group in found.groups],
        tolerance=found.about.setup["tolerance"],
        seconds=seconds,
        cpu_seconds=time.process_time() - cpu_began,
        whole_over_manager=seconds / (found.seconds_in_target - inside_before),
        megabytes_by_quarter=[memory[max(0, len(memory) * quarter // 4 - 1)] for quarter in (1, 2, 3, 4)],
    )


def speed(arguments) -> None:
    timed_run(EXAMPLE, arguments.scripts)


def gpu(arguments) -> None:
    from gpu import build_model

    model = build_model()
    for name in (EXAMPLE, "context"):
        timed_run(name, arguments.scripts, model, arguments.seconds, warm_up=1)


def first_failure(job) -> int | str:
    from fuzz_runs import searched

    torch.set_num_threads(1)
    found = searched(*job, shrink=False)
    return found.coverage.scripts if found.groups else "undecided" if found.coverage.undecided else "passed"


def zoo(arguments) -> None:
    from managers.right import RIGHT
    from managers.wrong import WRONG

    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    managers = {"wrong": WRONG, "right": RIGHT, None: [*WRONG, *RIGHT]}[arguments.only]
    jobs = [(manager, arguments.scripts, seed, arguments.dtype) for manager in managers for seed in seeds]
    with ProcessPoolExecutor(arguments.processes) as pool:
        results = pool.map(first_failure, jobs)
        for manager in managers:
            report(manager.__name__, kind=WRONG.get(manager, "right"), first=[next(results) for _ in seeds])


def hypothesis(arguments) -> None:
    """Hypothesis shrinks the random choices behind a script. Both start from the failure that it found."""
    from fuzz_runs import small_hybrid
    from hypothesis import HealthCheck, Phase, find, settings, strategies
    from managers import wrong

    options = settings(
        max_examples=2000,
        database=None,
        deadline=None,
        derandomize=True,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    totals = []
    for manager in (wrong.RejectedDraftsStay, wrong.ForkTakesWholeState, wrong.SaveIsLive, wrong.RowsBleedSlightly):
        with opened(Options(max_context=80), manager, small_hybrid()) as target:
            faults, tried = [], set()

            def fails(script, target=target, faults=faults, tried=tried):
                """A script that was tried before is not counted again."""
                if (key := script.as_json()) in tried:
                    return any(key == own for own, _ in faults)
                if not faults:
                    tried.clear()
                tried.add(key)
                if fault := target.check(script).fault:
                    faults.append((key, fault))
                return bool(fault)

            smallest = find(strategies.randoms().map(lambda rng: target.draw(rng, 0)), fails, settings=options)
            theirs = dict(faults)[smallest.as_json()].script
            shrunk, attempts = shrink(target, faults[0][1])
        totals.append((len(tried) - 1) / attempts)
        report(
            manager.__name__,
            hypothesis={"scripts": len(tried) - 1, "steps": len(theirs.steps)},
            vestige={"scripts": attempts, "steps": len(shrunk[-1].script.steps)},
        )
    report("median", hypothesis_over_vestige=statistics.median(totals))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, gpu, zoo, hypothesis)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--scripts", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=50, help="On the GPU, for each of the two runs.")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--only", choices=("wrong", "right"))
    chosen = parser.parse_args()
    parts[chosen.part](chosen)
