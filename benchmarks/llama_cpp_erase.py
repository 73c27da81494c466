"""Erasing a late turn of a long chat in llama.cpp: `python benchmarks/llama_cpp_erase.py FILE.gguf`.

It is timed against llama-cpp-python's own way to go on from the edited chat, in the same run.
"""

import argparse
import warnings

import torch
from erase import history, timed
from llama_cpp import Llama

from vestige import Context, LeftoverWarning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--tokens", type=int, default=8192)
    arguments, threads = parser.parse_args(), torch.get_num_threads()
    model = Llama(
        arguments.file, n_ctx=arguments.tokens + 512, n_threads=threads, n_threads_batch=threads, verbose=False
    )
    context = Context(model, model.tokenizer())
    context.sync(history(context._composer.renderer.tokenizer, arguments.tokens, 110))
    next(model.generate(context.ids))
    length, checkpoints = len(context), context._state.checkpoints
    print(
        f"{length:,} tokens; {len(checkpoints)} checkpoints in {sum(one.size for one in checkpoints) / 2**20:.1f} MiB"
    )

    with warnings.catch_warnings(action="ignore", category=LeftoverWarning):
        ours, receipt = timed(lambda: context.erase(context.handles[-4]))
    theirs, _ = timed(lambda: next(model.generate(context.ids)))
    print(f"Context: {ours:.3f} s, for {receipt.tokens_replayed} tokens")
    print(f"Llama.generate: {theirs:.2f} s, {theirs / ours:.1f} times that")


if __name__ == "__main__":
    main()
