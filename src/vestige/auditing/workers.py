"""Shards items over Ray actors, one model each. Only the driver writes to the run folder."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vestige.auditing.cluster import Worker, actors
from vestige.errors import VestigeError
from vestige.store.item import Item
from vestige.store.records import Row, Setup, Sweep
from vestige.store.settings import Settings
from vestige.study.materials import Materials

_DEATHS_A_WORKER = 3
_SHARDS_A_WORKER = 4


class _Worker(Worker):
    def start(self, study: Settings, materials: Materials, folder: Path) -> Setup:
        from vestige.auditing.pipeline import Pipeline

        if folder.is_dir():
            os.chdir(folder)
        self.source = Pipeline(study, materials)
        return self.source.setup

    def measure(self, items: list[Item], today: str | None) -> list[Row]:
        return [row for rows in self.source.rows(items, today) for row in rows]

    def seconds_for(self, count: int) -> float:
        return self.source.seconds_for(count) or 0.0

    def sweep(self) -> Sweep:
        return self.source.sweep(lambda done, total: None)


class RaySource:
    def __init__(self, ray: Any, study: Settings, materials: Materials) -> None:
        self.ray, self.study, self.materials = ray, study, ray.put(materials)
        self.count, self.actor = actors(ray, _Worker, study)
        self.deaths = 0
        self.idle: list[Any] = []
        self.starting = dict(self._start() for _ in range(self.count))
        self.setup = self._first_setup()

    def _start(self) -> tuple[Any, Any]:
        worker = self.actor.remote()
        return worker.call.remote("start", self.study, self.materials, Path.cwd()), worker

    def _result(self, reference: Any) -> Any:
        """None if the worker died, and another is then started."""
        try:
            result = self.ray.get(reference)
        except (self.ray.exceptions.RayActorError, self.ray.exceptions.OutOfMemoryError) as error:
            self.deaths += 1
            if self.deaths > _DEATHS_A_WORKER * self.count:
                raise VestigeError(
                    f"Ray workers keep dying. The same command resumes the run. Last: {error}"
                ) from error
            self.starting.update([self._start()])
            return None
        if isinstance(result, VestigeError):
            raise result
        return result

    def _first_setup(self) -> Setup:
        while True:
            (reference,), _ = self.ray.wait(list(self.starting))
            worker = self.starting.pop(reference)
            if (setup := self._result(reference)) is not None:
                self.idle.append(worker)
                return Setup.model_validate(setup)

    def _admit(self, setup: Setup) -> None:
        """Every worker runs the self-checks itself, and must be the same as the first in all that matters."""
        for name in ("fingerprint", "kernels", "versions", "arms", "layer_order"):
            if getattr(setup, name) != getattr(self.setup, name):
                raise VestigeError(f"the Ray workers differ in {name}, so their rows cannot be mixed")
        if [check.passed for check in setup.gates] != [check.passed for check in self.setup.gates]:
            raise VestigeError("a self-check passed on one Ray worker and failed on another")

    def rows(self, items: list[Item], today: str | None = None) -> Iterator[list[Row]]:
        size = self.study.batch_size or min(64, max(4, math.ceil(len(items) / (_SHARDS_A_WORKER * self.count))))
        waiting = deque(items[first : first + size] for first in range(0, len(items), size))
        running: dict[Any, tuple[Any, list[Item]]] = {}
        while waiting or running:
            while waiting and self.idle:
                worker, shard = self.idle.pop(), waiting.popleft()
                running[worker.call.remote("measure", shard, today)] = worker, shard
            (reference,), _ = self.ray.wait([*running, *self.starting])
            result = self._result(reference)
            if reference in self.starting:
                worker = self.starting.pop(reference)
                if result is not None:
                    self._admit(result)
                    self.idle.append(worker)
                continue
            worker, shard = running.pop(reference)
            if result is None:
                waiting.appendleft(shard)
            else:
                self.idle.append(worker)
                yield result

    def seconds_for(self, count: int) -> float | None:
        if not self.idle:
            return None
        worker = self.idle.pop()
        if (result := self._result(worker.call.remote("seconds_for", math.ceil(count / self.count)))) is None:
            return None
        self.idle.append(worker)
        return float(result)

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        """On one worker, since it stops at the first failure and shrinks it."""
        while True:
            if not self.idle:
                self._admit(self._first_setup())
            if (result := self._result(self.idle.pop().call.remote("sweep"))) is not None:
                return Sweep.model_validate(result)
