"""Measures batches side by side in child processes, for a model too small to gain from threads.

Only the parent writes to the run folder.
"""

import gc
import multiprocessing
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain

import torch

from vestige.auditing.pipeline import Pipeline
from vestige.auditing.run import Source
from vestige.core.arm import ARMS, is_function
from vestige.core.backend import BACKENDS
from vestige.core.probe import PROBES
from vestige.store.item import Item
from vestige.store.records import Row, Sweep
from vestige.store.settings import Settings

CAN_FORK = (sys.platform, platform.machine()) == ("linux", "x86_64")
"""Elsewhere, torch's kernels may keep thread pools that a child would wait for."""
_FEW_BATCHES_EACH, _FEWEST_ITEMS = 3, 12
_inherited: Pipeline


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _start_child(pipeline: Pipeline) -> None:
    global _inherited
    _inherited = pipeline
    torch.set_num_threads(1)  # More would wait for the parent's OpenMP threads, which a child does not have.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets it too, and ends its children.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _measure(items: list[Item], today: str | None) -> list[Row]:
    _inherited.forget_damage()  # Or the rows would depend on which batches this child happened to get.
    return list(chain.from_iterable(_inherited.rows(items, today)))


def _balanced(batches: list[list[Item]], processes: int) -> list[list[Item]]:
    """Few batches are halved, so that one slow batch does not leave the other processes idle."""
    if len(batches) >= _FEW_BATCHES_EACH * processes:
        return batches
    cuts = [len(batch) // 2 if len(batch) >= 2 * _FEWEST_ITEMS else 0 for batch in batches]
    return [half for batch, cut in zip(batches, cuts, strict=True) for half in (batch[:cut], batch[cut:]) if half]


class ChildSource:
    def __init__(self, pipeline: Pipeline, pool: ProcessPoolExecutor, count: int) -> None:
        self.pipeline, self.pool, self.count, self.setup = pipeline, pool, count, pipeline.setup

    def rows(self, items: list[Item], today: str | None = None) -> Iterator[list[Row]]:
        """If a child is killed, as for lack of memory, this process measures the rest."""
        batches, done = _balanced(self.pipeline.batches_of(items), self.count), 0
        with suppress(BrokenProcessPool):
            for future in [self.pool.submit(_measure, batch, today) for batch in batches]:
                yield future.result()
                done += 1
        yield from self.pipeline.rows(list(chain.from_iterable(batches[done:])), today)

    def seconds_for(self, count: int) -> float | None:
        seconds = self.pipeline.seconds_for(count)
        return seconds and seconds / self.count

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        return self.pipeline.sweep(advance)


def _runs_outside_code(settings: Settings) -> bool:
    """Such code may keep state from call to call, and that must show: it stays in one process."""
    has_functions = any(map(is_function, (settings.audited_arm, *settings.arms)))
    has_plugins = any(kind.has_outside_plugins for kind in (ARMS, PROBES, BACKENDS))
    return has_functions or has_plugins or settings.trust_remote_code


def _child_count(pipeline: Pipeline) -> int:
    most = pipeline.backend.most_processes()
    if most < 2 or not CAN_FORK or _runs_outside_code(pipeline.settings):
        return 1
    items = pipeline.materials.first(pipeline.materials.least)
    return min(most, len(_balanced(pipeline.batches_of(items), most)))


@contextmanager
def _children(pipeline: Pipeline, count: int) -> Iterator[ChildSource]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    gc.freeze()  # A collection would copy shared pages into each child, and takes seconds as the command ends.
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_child, (pipeline,)) as pool:
        try:
            pool.submit(int)  # The first task starts every process.
            yield ChildSource(pipeline, pool, count)
        finally:
            for child in set(multiprocessing.active_children()) - others:
                child.kill()


def in_children_if_faster(pipeline: Pipeline, stack: ExitStack) -> Source:
    """Starts them at once: later, they would inherit the run folder's lock, and the progress bar's."""
    if (count := _child_count(pipeline)) > 1:
        with suppress(OSError):  # A container may have no /dev/shm, or allow no more processes.
            return stack.enter_context(_children(pipeline, count))
    return pipeline
