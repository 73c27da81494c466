"""What the vLLM plug-in costs: `VLLM_PYTHON=.tools/vllm-0.32.0/bin/python python benchmarks/forget.py`.

Servers with and without it take turns at the same chats. Then forgets are timed, in a small cache and a large one.
"""

import argparse
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from scipy import stats

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "servers")]

from forgetting import application, text  # noqa: E402

CHATS_AT_ONCE = 4


def seconds(act) -> float:
    start = time.perf_counter()
    act()
    return time.perf_counter() - start


def serve(app, turn: int) -> None:
    def chat(number: int) -> None:
        prompt = text("system", 300)
        for part in range(2):
            prompt += text(f"{turn}/{number}/{part}", 150)
            prompt += app.ask(f"chat-{turn}-{number}", prompt, 16)[1]

    with ThreadPoolExecutor(CHATS_AT_ONCE) as pool:
        list(pool.map(chat, range(CHATS_AT_ONCE)))


def compare_serving(stock, plugged, turns: int) -> None:
    ratios = []
    for turn in range(turns + 2):
        times = {app: seconds(partial(serve, app, turn)) for app in [stock, plugged][:: 1 if turn % 2 else -1]}
        ratios += [times[plugged] / times[stock]] * (turn >= 2)
    interval = stats.bootstrap((ratios,), statistics.median, method="percentile", random_state=0).confidence_interval
    print(
        f"with the plug-in: {statistics.median(ratios):.3f} times as long ({interval.low:.3f} to {interval.high:.3f})"
    )


def time_forgets(app, name: str) -> None:
    for tokens in (100, 1000, 4000):
        times = []
        for turn in range(7):
            app.ask("forgotten", text(turn, tokens), 1)
            times.append(seconds(partial(app.forget, "forgotten")))
        print(f"{name} cache, {tokens:>5,} tokens: forget takes {statistics.median(times) * 1000:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="carrier")
    parser.add_argument("--turns", type=int, default=40)
    arguments = parser.parse_args()
    with ExitStack() as stack:

        def start(size: int, **variables):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            options = {"model": arguments.model, "VESTIGE_CACHE_DIGEST": None} | variables
            # With no planted faults, which would read a file in each step.
            flags = ("--kv-cache-memory-bytes", size, "--worker-extension-cls", "vllm_kernels.Extension")
            return stack.enter_context(application(folder, *flags, **options))

        stock, plugged = start(2**28, VLLM_PLUGINS=None), start(2**28)
        compare_serving(stock, plugged, arguments.turns)
        time_forgets(plugged, "256 MiB")
        time_forgets(start(2**32), "4 GiB")


if __name__ == "__main__":
    main()
