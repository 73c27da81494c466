"""How often the self-checks fail a right engine under coarse rounding, and pass a faulty one.

The models are tiny hybrids with experts and random weights. The 8-bit ones need bitsandbytes.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))
from faults import FAULTS  # noqa: E402
from tiny import build, random_ids, self_checks_of  # noqa: E402

from vestige.backends.transformers.batched.model import BatchedModel  # noqa: E402
from vestige.backends.transformers.model.loaded import LoadedModel  # noqa: E402

FAMILIES = {
    "bfloat16": ("qwen3_5_moe", "qwen3_next", "granitemoehybrid", "kimi_linear"),
    # Stock Kimi Linear fails in bitsandbytes' 8-bit kernel.
    "8-bit": ("qwen3_5_moe", "qwen3_next", "granitemoehybrid"),
}


def in_8_bits(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(load_in_8bit=True)
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(folder, quantization_config=config, dtype=torch.bfloat16, device_map="cpu")


PRECISIONS = {"bfloat16": lambda model: model.bfloat16(), "8-bit": in_8_bits}


def first_failure(model, seed: int) -> str | None:
    checks = self_checks_of(BatchedModel(LoadedModel(model)), random_ids(200, seed))
    results = (check() for check in (checks.swap, checks.no_op, checks.continuation, checks.oracle, checks.carry))
    failed = (check for check in results if not check.passed)
    return next((f"{check.name} ({check.error}, {check.tolerance}): {check.detail}" for check in failed), None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--families", nargs="+", help="taken in turn")
    parser.add_argument("--models", type=int, default=20)
    parser.add_argument("--faulty", type=int, default=20, help="how many of them also get each fault")
    parser.add_argument("--seed", type=int, default=100, help="of the first model")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    mistakes = 0
    for precision in arguments.precisions:
        failed, caught, faulty = 0, Counter(), min(arguments.faulty, arguments.models)
        families = arguments.families or FAMILIES[precision]
        for index in range(arguments.models):
            family, seed = families[index % len(families)], arguments.seed + index
            model, missed = PRECISIONS[precision](build(family, seed=seed)), []
            failure = first_failure(model, seed)
            failed += failure is not None
            for name, planted in FAULTS.items() if index < faulty else ():
                with planted():
                    is_caught = first_failure(model, seed) is not None
                caught[name] += is_caught
                missed += [] if is_caught else [name]
            misses = f"; misses {missed or 'nothing'}" if index < faulty else ""
            print(f"  {family}, seed {seed}: fails {failure or 'nothing'}{misses}", flush=True)
        print(f"{precision}: the right engine fails on {failed} of {arguments.models} models")
        for name, count in caught.items():
            print(f"{precision}: {name}: caught on {count} of {faulty}")
        mistakes += failed + sum(faulty - count for count in caught.values())
    return 1 if mistakes else 0


if __name__ == "__main__":
    sys.exit(main())
