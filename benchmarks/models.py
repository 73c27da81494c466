"""Tries a tiny checkpoint of every causal model type, and writes the tables in docs/models.md: `make model-types`.

Each outcome is stored at once in tests/engine/model_types.json. Name types to try only those.
"""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).parents[1]
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests" / "engine")]
from model_table import Record, with_tables  # noqa: E402
from model_types import CAUSAL_TYPES, outcome_of  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--resume", action="store_true", help="skip the types that have an outcome")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(CAUSAL_TYPES):
        parser.error(f"not a causal model type: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    record = Record.read()
    if not (arguments.types or arguments.resume):
        record = Record(transformers.__version__, {})
    elif record.transformers != transformers.__version__:
        parser.error(f"the stored outcomes are for transformers {record.transformers}: try every type")
    types = [name for name in arguments.types or CAUSAL_TYPES if not (arguments.resume and name in record.outcomes)]
    crashed = []
    for number, name in enumerate(types, 1):
        began = time.process_time()
        record.outcomes.pop(name, None)
        try:
            with tempfile.TemporaryDirectory() as folder:
                record.outcomes[name] = outcome_of(name, Path(folder))
        except Exception:
            traceback.print_exc(limit=-6)
            crashed.append(name)
        record.write()
        outcome, seconds = record.outcomes.get(name, "neither passed nor refused"), time.process_time() - began
        print(f"{number}/{len(types)} {name} ({seconds:.0f} s): {outcome}", flush=True)

    page = ROOT / "docs" / "models.md"
    page.write_text(with_tables(page.read_text(encoding="utf-8"), record), encoding="utf-8")
    if crashed:
        print(f"Neither passed nor refused: {' '.join(crashed)}")
    return 1 if crashed else 0


if __name__ == "__main__":
    sys.exit(main())
