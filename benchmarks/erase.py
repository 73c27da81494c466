"""What erasing an unmarked chat turn costs, against a fresh prefill in the same run.

    python benchmarks/erase.py --model 27b     Qwen3.8-27B's shape, random weights in bfloat16, on one GPU
    python benchmarks/erase.py                 the bundled `reference`, on the CPU

A fresh prefill is one forward call over all the tokens: by stock transformers, and with vestige's fused kernels.
Each time is the least of several, and an erase's includes rendering the chat again and looking for leftovers.
"""

import argparse
import random
import time
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from vestige import Context, LeftoverWarning
from vestige.backends.transformers.kernels.fast_calls import FastCalls
from vestige.backends.transformers.model.cache import new_cache
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.reference import BUNDLED, locate

WORDS = ("order", "ticket", "please", "check", "room", "today", "thanks", "status", "invoice", "the", "is", "and")


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    def now() -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()

    began = now()
    result = action()
    return now() - began, result


def history(tokenizer: Any, tokens: int, turn: int) -> list[dict[str, str]]:
    """Ragged turns of about `turn` tokens, and at least `tokens` in all."""
    rng, messages, total = random.Random(0), [], 0
    while total < tokens:
        size = rng.randint(turn // 2, 3 * turn // 2)
        message = {"role": ("user", "assistant")[len(messages) % 2], "content": ""}
        while (length := len(tokenizer.apply_chat_template([message])["input_ids"])) < size - 8:
            message["content"] += " ".join(rng.choices(WORDS, k=max(1, (size - length) // 16))) + " "
        messages.append(message)
        total += length
    return messages


class Benchmark:
    def __init__(self, model: Any, *, tokens: int = 16384, tail: int = 512, turn: int = 110, repeats: int = 3) -> None:
        if tokens < 2 * tail or tail < 2 * turn or repeats < 1:
            raise ValueError(f"needs at least {2 * tail} tokens, a tail of two turns, and one repeat")
        self.model, self.tokens, self.tail, self.repeats = model, tokens, tail, repeats
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(locate("reference"))
        self.messages = history(self.tokenizer, tokens + 2 * tail, turn)
        ids = self.tokenizer.apply_chat_template(self.messages)["input_ids"][:tokens]

        loaded = LoadedModel(model)
        self.fresh, logits = {}, {}
        for name, calls in (("stock", loaded), ("fused", FastCalls(loaded))):
            runs = [timed(partial(calls.feed, ids, 0, self._blank(loaded, name))) for _ in range(min(2, repeats))]
            self.fresh[name], logits[name] = min(seconds for seconds, _ in runs), runs[0][1][-1]
        context = Context(model)
        context.append(ids)
        self.logit_difference = float((context.logits - logits["stock"]).abs().max())
        self.logit_spread = float(logits["stock"].float().std())

    @staticmethod
    def _blank(loaded: LoadedModel, name: str) -> Any:
        """The fused kernels write into state that is already there."""
        return new_cache(loaded.model) if name == "stock" else loaded.layout.assemble(loaded.layout.blank(), 0)

    def _worst_length(self, context: Context) -> int:
        """The number of turns at which the tail's first turn lies furthest from a checkpoint. It is never too short."""
        spans, checkpoints = [handle.span for handle in context.handles], [0, *context.checkpoints]
        starts = [span.start for span in spans]

        def replayed(count: int) -> int:
            first = spans[min(count - 1, bisect_left(starts, spans[count - 1].stop - self.tail))]
            return spans[count - 1].stop - len(first) - checkpoints[bisect_right(checkpoints, first.start) - 1]

        return max((at + 1 for at, span in enumerate(spans) if span.stop >= self.tokens), key=replayed)

    def _erase(self, context: Context, index: int, repeats: int) -> dict[str, Any]:
        """Erases a turn, and puts it back with `sync`."""
        messages, logits, position = context.messages, context.logits, context.handles[index].span.start
        erases, syncs, calls = [], [], []
        for _ in range(repeats):
            calls.clear()
            with self.model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1)):
                seconds, receipt = timed(partial(context.erase, context.handles[index]))
            erases.append(seconds)
            syncs.append(timed(partial(context.sync, messages))[0])
        return {
            "position": position,
            "tokens_replayed": receipt.tokens_replayed,
            "calls": len(calls),
            "seconds": min(erases),
            "sync_seconds": min(syncs),
            "same_bits": torch.equal(context.logits, logits),
        }

    def measure(self, **options: Any) -> dict[str, Any]:
        """`options` go to `Context`."""
        context = Context.from_messages(self.model, self.tokenizer, self.messages, **options)
        count = self._worst_length(context)
        with warnings.catch_warnings(action="ignore", category=LeftoverWarning):
            context.sync(self.messages[:count])
            starts, length = [handle.span.start for handle in context.handles], len(context)
            tail = range(min(count - 1, bisect_left(starts, length - self.tail)), count)
            erases = [{"place": "tail"} | self._erase(context, index, self.repeats) for index in tail]

            # The long replays are of no more tokens than the fresh prefills read.
            context.sync(self.messages[: bisect_right(starts, self.tokens) - 1])
            erases.append({"place": "middle"} | self._erase(context, count // 2, 1))
            erases.append({"place": "start"} | self._erase(context, 0, min(2, self.repeats)))
        return {"tokens": length, "checkpoints": len(context.checkpoints), "erases": erases}

    def header(self) -> str:
        return (
            f"A fresh prefill of {self.tokens} tokens: {self.fresh['stock']:.3f} s stock, {self.fresh['fused']:.3f} s "
            f"fused. A Context's logits differ from stock's by at most {self.logit_difference:.2g}; their standard "
            f"deviation is {self.logit_spread:.2g}."
        )

    def table(self, result: dict[str, Any]) -> str:
        rows, stock, fused = result["erases"], self.fresh["stock"], self.fresh["fused"]
        lines = [
            f"The tail ends at token {result['tokens']}. {result['checkpoints']} checkpoints.",
            "| turn | at token | tokens replayed | calls | erase (s) | x stock | x fused | sync back (s) |",
            "|---|---|---|---|---|---|---|---|",
        ]
        lines += [
            f"| {row['place']} | {row['position']} | {row['tokens_replayed']} | {row['calls']} | {row['seconds']:.3f} "
            f"| {stock / row['seconds']:.2f} | {fused / row['seconds']:.2f} | {row['sync_seconds']:.3f} |"
            for row in rows
        ]
        is_same = all(row["same_bits"] for row in rows)
        return "\n".join([*lines, f"sync brought back {'the same' if is_same else 'OTHER'} logits, bit for bit."])


def main() -> None:
    began = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=[*BUNDLED, "27b"], default="reference")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--spacing", type=int, nargs="+", default=[], help="values of checkpoint_spacing to try too")
    parser.add_argument("--seconds", type=float, default=90, help="try no further spacing that would end after this")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if arguments.model == "27b":
        from gpu import build_model

        model, machine = build_model(), torch.cuda.get_device_name()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(locate(arguments.model))
        machine = f"CPU, {torch.get_num_threads()} threads"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{arguments.model}, {machine}, {versions}, {'with' if find_spec('fla') else 'no'} fla-core", flush=True)

    benchmark = Benchmark(model, tokens=arguments.tokens, repeats=arguments.repeats)
    print(benchmark.header(), flush=True)
    seconds = 0.0
    for spacing in (None, *arguments.spacing):
        elapsed = time.perf_counter() - began
        print(f"\ncheckpoint_spacing={spacing or 'default'}, {elapsed:.0f} s in", flush=True)
        if spacing and elapsed + seconds > arguments.seconds:
            print("Not tried: it would end after --seconds.")
            continue
        seconds, result = timed(partial(benchmark.measure, checkpoint_spacing=spacing))
        print(benchmark.table(result), flush=True)


if __name__ == "__main__":
    main()
