"""What erasing costs, as ratios within one run: `python benchmarks/erase.py`.

The baselines are the same forward calls on a stock cache. `measure` takes any supported model and device.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import transformers

from vestige import Context
from vestige.backends.transformers.cache import Cache, new_cache
from vestige.backends.transformers.model import LoadedModel
from vestige.reference import BUNDLED, locate

PLACES = ("end", "middle", "start")


def _seconds(host: LoadedModel, action: Callable[[], Any]) -> tuple[float, Any]:
    def now() -> float:
        if host.device.type == "cuda":
            torch.cuda.synchronize(host.device)
        return time.perf_counter()

    began = now()
    result = action()
    return now() - began, result


def _feed(host: LoadedModel, cache: Cache, position: int, segments: list[list[int]]) -> torch.Tensor:
    for segment in segments:
        logits = host.feed(segment, position, cache)
        position += len(segment)
    return logits[-1]


def _once(
    host: LoadedModel, tokens: int, tail: int, span: int, interval: int, options: dict[str, Any]
) -> tuple[dict[Any, float], dict[str, dict[str, float]]]:
    """One timing of everything, and what each erase did."""
    ids = torch.randint(3, host.vocabulary, (tokens,), generator=torch.Generator().manual_seed(0)).tolist()
    private = dict(zip(PLACES, (tokens - tail - span, tokens // 2, tokens // 16), strict=True))
    edges = {*range(0, tokens, interval), tokens, *private.values(), *(at + span for at in private.values())}
    edges -= {inside for at in private.values() for inside in range(at + 1, at + span)}
    segments = {start: ids[start:stop] for start, stop in pairwise(sorted(edges))}

    context, stock = Context(host.model, checkpoint_interval=interval, **options), new_cache(host.model)
    times: dict[Any, float] = {}
    handles, snapshots, facts = {}, {}, {}
    # The two prefills take turns, so that a change in the machine's load falls on both.
    for start, segment in segments.items():
        marked = start in private.values()
        if marked:
            snapshots[start] = copy.deepcopy(stock)
        times["stock", start], _ = _seconds(host, partial(host.feed, segment, start, stock))
        times["context", start], handles[start] = _seconds(host, partial(context.append, segment, private=marked))
    del stock
    # Twice, since the first call of a shape can compile kernels.
    whole = (_seconds(host, partial(host.feed, ids, 0, new_cache(host.model)))[0] for _ in range(2))
    times["one call"] = min(whole)

    # From the last span to the first, so that each still lies where its snapshot was taken.
    for place, start in private.items():
        del segments[start]
        suffix = [segment for at, segment in segments.items() if at > start]
        times["suffix", place], logits = _seconds(host, partial(_feed, host, snapshots.pop(start), start, suffix))
        times["erase", place], receipt = _seconds(host, partial(context.erase, handles[start]))
        facts[place] = {
            "position": start,
            "checkpoint": receipt.checkpoint,
            "tokens_replayed": receipt.tokens_replayed,
            "logit_difference": float((context.logits - logits).abs().max()),
        }
        if place == "end":
            # The tokens just before it have no checkpoint of their own.
            before = max(at for at in segments if at < start)
            cut = min(span, len(segments[before]) - 1)
            del segments[before][len(segments[before]) - cut :]
            times["erase", "unmarked"], receipt = _seconds(host, partial(context.erase, range(start - cut, start)))
            facts["unmarked"] = {
                "position": start - cut,
                "checkpoint": receipt.checkpoint,
                "tokens_replayed": receipt.tokens_replayed,
            }
    return times, facts


def measure(
    model: Any,
    *,
    tokens: int = 16384,
    tail: int = 256,
    span: int = 32,
    interval: int = 1024,
    repeats: int = 3,
    **options: Any,
) -> dict[str, Any]:
    """Times, each the least of `repeats`, and their ratios. `options` go to `Context`.

    `private` spans of `span` tokens lie `tail` tokens from the end, in the middle, and near the start.
    """
    shortest = 2 * (tail + 3 * span)
    if tokens < shortest or min(tail, span, repeats) < 1 or span > interval:
        raise ValueError(f"needs at least {shortest} tokens, one repeat, a tail, and a span within the interval")
    host = LoadedModel(model)
    _once(host, min(tokens, max(shortest, 2 * interval)), tail, span, interval, options)  # Warms kernels up.
    runs = [_once(host, tokens, tail, span, interval, options) for _ in range(repeats)]
    least = {name: min(times[name] for times, _ in runs) for name in runs[0][0]}
    stock, context = (sum(s for name, s in least.items() if name[0] == kind) for kind in ("stock", "context"))
    # Against the quicker way to read it all again.
    reread = min(stock, least["one call"])
    erases = runs[0][1]
    for place, row in erases.items():
        row["seconds"] = least["erase", place]
        row["speedup"] = reread / row["seconds"]
        if place in PLACES:
            row["suffix_seconds"] = least["suffix", place]
            row["over_suffix"] = row["seconds"] / row["suffix_seconds"]
    marked = [erases[place] for place in PLACES]
    return {
        "tokens": tokens,
        "repeats": repeats,
        "one_call_seconds": least["one call"],
        "segmented_seconds": stock,
        "checkpointed_seconds": context,
        "checkpoint_overhead": context / stock - 1,
        "erases": erases,
        "targets": {
            "an erase near the end is 20 times faster than reading again": erases["end"]["speedup"] >= 20,
            "an erase takes at most 1.2 times its suffix calls plus 20 ms": all(
                row["seconds"] <= 1.2 * row["suffix_seconds"] + 0.02 for row in marked
            ),
            "checkpoints add at most 5% to a prefill": context <= 1.05 * stock,
        },
    }


def table(result: dict[str, Any]) -> str:
    lines = [
        f"Reading {result['tokens']} tokens: {result['one_call_seconds']:.3f} s in one call, "
        f"{result['segmented_seconds']:.3f} s in segments, {result['checkpointed_seconds']:.3f} s with "
        f"checkpoints ({result['checkpoint_overhead']:+.1%})",
        "",
        "| span | at token | tokens replayed | erase (s) | faster than reading again | over suffix calls |",
        "|---|---|---|---|---|---|",
    ]
    for place, row in result["erases"].items():
        over = f"{row['over_suffix']:.2f}x" if place in PLACES else ""
        lines.append(
            f"| {f'private, {place}' if place in PLACES else place} | {row['position']} "
            f"| {row['tokens_replayed']} | {row['seconds']:.3f} | {row['speedup']:.1f}x | {over} |"
        )
    targets = [f"{'met' if met else 'MISSED'}: {target}" for target, met in result["targets"].items()]
    return "\n".join([*lines, "", *targets])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=BUNDLED, default="reference")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(locate(arguments.model))
    print(f"{arguments.model}, CPU, {torch.get_num_threads()} threads, transformers {transformers.__version__}")
    print(table(measure(model, tokens=arguments.tokens, repeats=arguments.repeats)))


if __name__ == "__main__":
    main()
