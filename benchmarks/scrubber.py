"""How the check of a scrubber on every chat of a log grows with the log, in time and in memory.

    python benchmarks/scrubber.py                  10,000 and 100,000 short chats
    python benchmarks/scrubber.py --chats 20000    2,000 and 20,000

Each size runs in a process of its own, on one core, and is timed by its CPU time. That is all of an audit but
the model's part: reading the file for its values and items, and then the check.
"""

import argparse
import json
import random
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from vestige.core.function import UserFunction
from vestige.core.payload import PAYLOADS
from vestige.importers.load import load
from vestige.scrubbers.log_check import check_log
from vestige.store.settings import Settings

CARD = r"\d(?:[ .-]?\d){12,18}"
CARD_OR_ITS_END = re.compile(rf"{CARD}|(?<=ending in )\d{{4}}")
MOST_GROWTH = 12
"""Of the time, for ten times the chats."""


def scrub(messages: list[dict[str, Any]]) -> Any:
    return json.loads(CARD_OR_ITS_END.sub("[CARD]", json.dumps(messages, ensure_ascii=False)))


def chat(rng: random.Random) -> dict[str, Any]:
    """With a card of its own in two layouts, its last digits, and a number that may equal those by chance."""
    card = PAYLOADS["card"].draw(rng, "0000 0000 0000 0000")
    call = {"name": "charge", "arguments": json.dumps({"card": card.replace(" ", "")})}
    return {
        "messages": [
            {"role": "user", "content": f"Please renew {rng.randrange(1000, 10000)} for me. My card is {card}."},
            {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "c1", "content": '{"ok": true}'},
            {"role": "assistant", "content": f"That is done, with the card ending in {card[-4:]}."},
        ]
    }


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(path: Path, count: int) -> tuple[float, float]:
    """CPU seconds, and the process's peak memory."""
    began = time.process_time()
    real = load(path, CARD, most=32, for_scrubber=True).real
    assert real is not None
    sweep = check_log(UserFunction("scrub", scrub), real, Settings(items=path), lambda done, total: None)
    if sweep.failures or not sweep.coverage or (sweep.coverage.chats, sweep.coverage.copies) != (count, 3 * count):
        raise RuntimeError(f"the check did not pass a right scrubber on every chat: {sweep}")
    return time.process_time() - began, peak_megabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", type=int, default=100_000, help="in the larger log")
    most = parser.parse_args().chats
    if most < 10:
        parser.error("--chats must be 10 or more")

    seconds = []
    print(f"{'chats':>9} {'file, MB':>9} {'CPU, s':>8} {'peak memory, MB':>16}")
    with tempfile.TemporaryDirectory() as folder:
        for count in (most // 10, most):
            path, rng = Path(folder) / "chats.jsonl", random.Random(0)
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(chat(rng)) + "\n" for _ in range(count))
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                took, peak = process.submit(measure, path, count).result()
            seconds.append(took)
            print(f"{count:>9,} {path.stat().st_size / 2**20:>9.1f} {took:>8.1f} {peak:>16.0f}", flush=True)
    print(f"Ten times the chats take {seconds[1] / seconds[0]:.1f} times as long.")
    sys.exit(seconds[1] > MOST_GROWTH * seconds[0])


if __name__ == "__main__":
    main()
