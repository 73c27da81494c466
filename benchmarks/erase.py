"""What erasing a turn costs, against a fresh prefill by stock transformers in the same run.

    python benchmarks/erase.py --model 27b     Qwen3.8-27B's shape, random weights in bfloat16, on one GPU
    python benchmarks/erase.py                 the bundled `reference`, on the CPU

`--interval 512 2048` tries other values of `checkpoint_interval`. `measure` takes any supported model and device.
"""

import argparse
import random
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from vestige import Context, LeftoverWarning
from vestige.backends.transformers.cache import new_cache
from vestige.backends.transformers.model import LoadedModel
from vestige.reference import BUNDLED, locate

WORDS = ("order", "ticket", "please", "check", "room", "today", "thanks", "status", "invoice", "the", "is", "and")
TAIL_SPEEDUP, WORST_SLOWDOWN = 20, 1.1


def timed(loaded: LoadedModel, action: Callable[[], Any]) -> tuple[float, Any]:
    def now() -> float:
        if loaded.device.type == "cuda":
            torch.cuda.synchronize(loaded.device)
        return time.perf_counter()

    began = now()
    result = action()
    return now() - began, result


def history(tokenizer: Any, tokens: int, turn: int) -> list[dict[str, str]]:
    """Ragged turns of about `turn` tokens, as many as fit."""
    rng, messages, total = random.Random(0), [], 0
    while total < tokens:
        size = min(rng.randint(turn // 2, 3 * turn // 2), tokens - total)
        message = {"role": ("user", "assistant")[len(messages) % 2], "content": ""}
        while (length := len(tokenizer.apply_chat_template([message])["input_ids"])) < size - 8:
            message["content"] += " ".join(rng.choices(WORDS, k=max(1, (size - length) // 16))) + " "
        if total + length > tokens:
            break
        messages.append(message)
        total += length
    return messages


def _erase(loaded: LoadedModel, context: Context, index: int, repeats: int) -> dict[str, Any]:
    """Erases a turn that has no mark, and puts it back with `sync`."""
    messages, logits, position = context.messages, context.logits, context.handles[index].span.start
    erases, syncs, calls = [], [], []
    for _ in range(repeats):
        calls.clear()
        with loaded.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1)):
            seconds, receipt = timed(loaded, partial(context.erase, context.handles[index]))
        erases.append(seconds)
        syncs.append(timed(loaded, partial(context.sync, messages))[0])
    return {
        "position": position,
        "tokens_replayed": receipt.tokens_replayed,
        "calls": len(calls),
        "seconds": min(erases),
        "sync_seconds": min(syncs),
        "same_bits": torch.equal(context.logits, logits),
    }


def measure(
    model: Any, *, tokens: int = 16384, tail: int = 512, turn: int = 110, repeats: int = 3, **options: Any
) -> dict[str, Any]:
    """Each time is the least of `repeats`. `options` go to `Context`."""
    if tokens < 2 * tail or tail < 2 * turn or repeats < 1:
        raise ValueError(f"needs at least {2 * tail} tokens, a tail of two turns, and one repeat")
    loaded, tokenizer = LoadedModel(model), transformers.AutoTokenizer.from_pretrained(locate("reference"))
    context = Context.from_messages(model, tokenizer, history(tokenizer, tokens, turn), **options)
    ids = context.ids

    def stock(count: int) -> tuple[float, torch.Tensor]:
        runs = [timed(loaded, partial(loaded.feed, ids[:count], 0, new_cache(model))) for _ in range(repeats)]
        return min(seconds for seconds, _ in runs), runs[0][1][-1]

    (fresh, logits), (short_call, _) = stock(len(ids)), stock(16)
    difference = float((context.logits - logits).abs().max())
    starts = [handle.span.start for handle in context.handles]
    places = {index: "tail" for index, start in enumerate(starts) if start >= len(ids) - tail}
    places |= {len(starts) // 2: "middle", 0: "start"}
    with warnings.catch_warnings(action="ignore", category=LeftoverWarning):
        # A long replay warms its own kernels up, so it is repeated less.
        erases = [
            {"place": place} | _erase(loaded, context, index, repeats if place == "tail" else min(2, repeats))
            for index, place in places.items()
        ]
    speedup = fresh / max(row["seconds"] for row in erases if row["place"] == "tail")
    slowdown = max(row["seconds"] for row in erases) / fresh
    return {
        "tokens": len(ids),
        "turns": len(starts),
        "checkpoints": len(context.checkpoints),
        "fresh_seconds": fresh,
        "short_call_seconds": short_call,
        "logit_difference": difference,
        "erases": erases,
        "targets": {
            f"any turn in the last {tail} tokens, at least {TAIL_SPEEDUP}x a fresh prefill: {speedup:.1f}x": (
                speedup >= TAIL_SPEEDUP
            ),
            f"no erase takes over {WORST_SLOWDOWN}x a fresh prefill: {slowdown:.2f}x": slowdown <= WORST_SLOWDOWN,
            "sync brings back the bits of from_messages": all(row["same_bits"] for row in erases),
        },
    }


def table(result: dict[str, Any]) -> str:
    lines = [
        f"{result['tokens']} tokens in {result['turns']} turns, {result['checkpoints']} checkpoints. Stock "
        f"transformers: {result['fresh_seconds']:.3f} s in one call, {result['short_call_seconds']:.3f} s for 16 "
        f"tokens. Logits differ from stock's by {result['logit_difference']:.2g}.",
        "",
        "| turn | at token | tokens replayed | calls | erase (s) | faster than a fresh prefill | sync back (s) |",
        "|---|---|---|---|---|---|---|",
    ]
    lines += [
        f"| {row['place']} | {row['position']} | {row['tokens_replayed']} | {row['calls']} | {row['seconds']:.3f} "
        f"| {result['fresh_seconds'] / row['seconds']:.2f}x | {row['sync_seconds']:.3f} |"
        for row in result["erases"]
    ]
    targets = [f"{'met' if met else 'MISSED'}: {target}" for target, met in result["targets"].items()]
    return "\n".join([*lines, "", *targets])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=[*BUNDLED, "27b"], default="reference")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--interval", type=int, nargs="+", default=[1024])
    parser.add_argument("--stock-kernels", action="store_true", help="as with fast_kernels=False")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.model == "27b":
        from gpu import build_model

        model, machine = build_model(), torch.cuda.get_device_name()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(locate(arguments.model))
        machine = f"CPU, {torch.get_num_threads()} threads"
    print(f"{arguments.model}, {machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    for interval in arguments.interval:
        print(f"\ncheckpoint_interval={interval}", flush=True)
        options = {"checkpoint_interval": interval, "fast_kernels": False if arguments.stock_kernels else None}
        result = measure(model, tokens=arguments.tokens, repeats=arguments.repeats, **options)
        print(table(result), flush=True)


if __name__ == "__main__":
    main()
