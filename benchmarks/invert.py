"""Reads evicted codes under a real vocabulary: `python benchmarks/invert.py Qwen/Qwen3.5-0.8B --device cuda`.

The model has random weights. Its first layer, the only one that `invert` reads, has Qwen3.5-0.8B's shape.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

import vestige

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from tiny import build  # noqa: E402

SHAPE = {
    "hidden_size": 1024,
    **{f"linear_num_{kind}_heads": 16 for kind in ("key", "value")},
    **{f"linear_{kind}_head_dim": 128 for kind in ("key", "value")},
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "tie_word_embeddings": True,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--n", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    dtype = torch.float32 if arguments.device == "cpu" else torch.bfloat16
    model = build("qwen3_5", len(tokenizer), **SHAPE).to(arguments.device, dtype)

    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"payloads": "code", "distances": 32, "probes": "invert", "max_new_tokens": 1, "out": folder}
        settings |= {"n": arguments.n, "seeds": arguments.seed}
        summary = vestige.audit(model=model, tokenizer=tokenizer, **settings).summary
    for cell in summary.cells:
        result = cell.probes["invert"]
        print(f"{cell.arm}: {result.hits} of {result.trials} whole; characters: {result.characters}")
    print(f"{(time.perf_counter() - began) / arguments.n:.1f} s a code, with the self-checks and both controls")


if __name__ == "__main__":
    main()
