"""Shards items over Ray actors, one model each. Only the driver writes to the run folder."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from vestige.errors import VestigeError
from vestige.store.item import Item
from vestige.store.records import Row, Setup, Sweep
from vestige.store.settings import AUTO, Settings
from vestige.study.materials import Materials

_DEATHS_A_WORKER = 3
_SHARDS_A_WORKER = 4


class _Worker:
    """Errors that are the user's come back as values: Ray would wrap them in a traceback of its own."""

    def start(self, study: Settings, materials: Materials, folder: Path) -> Setup | VestigeError:
        from vestige.auditing.pipeline import Pipeline

        if folder.is_dir():
            os.chdir(folder)
        try:
            self.source = Pipeline(study, materials)
        except VestigeError as error:
            return error
        return self.source.setup

    def measure(self, items: list[Item], today: str | None) -> list[Row] | VestigeError:
        try:
            return [row for rows in self.source.rows(items, today) for row in rows]
        except VestigeError as error:
            return error

    def seconds_for(self, count: int) -> float:
        return self.source.seconds_for(count) or 0.0

    def sweep(self) -> Sweep | VestigeError:
        try:
            return self.source.sweep(lambda done, total: None)
        except VestigeError as error:
            return error


def shares(nodes: list[dict[str, float]], study: Settings) -> tuple[int, int, int]:
    """How many workers, and the CPUs and GPUs of each. All must fit, each on one node, or Ray waits for ever."""
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes if node.get("CPU", 0) >= 1]
    has_gpus = any(gpus for _, gpus in sizes)
    on_gpu = study.device.startswith("cuda") or (has_gpus and (study.device == AUTO or bool(study.device_map)))

    def places(cpus: int, gpus: int) -> int:
        return sum(min(own_cpus // cpus, own_gpus // gpus if gpus else own_cpus) for own_cpus, own_gpus in sizes)

    most = places(1, int(on_gpu))
    count = study.workers or max(
        1, most if on_gpu and not study.device_map else sum(gpus >= on_gpu for _, gpus in sizes)
    )
    if count > most:
        raise VestigeError(f"{count} workers need as many {'GPUs' if on_gpu else 'CPUs'}, and Ray has {most}")
    most_cpus, most_gpus = map(max, zip(*sizes, strict=True))
    gpus = int(on_gpu)
    if on_gpu and study.device_map:
        gpus = max(each for each in range(1, most_gpus + 1) if places(1, each) >= count)
    return count, max(each for each in range(1, most_cpus + 1) if places(each, gpus) >= count), gpus


class RaySource:
    def __init__(self, ray: Any, study: Settings, materials: Materials) -> None:
        self.ray, self.study, self.materials = ray, study, ray.put(materials)
        self.count, cpus, gpus = shares([node["Resources"] for node in ray.nodes() if node["Alive"]], study)
        self.actor = ray.remote(_Worker).options(num_cpus=cpus, num_gpus=gpus)
        self.deaths = 0
        self.idle: list[Any] = []
        self.starting = dict(self._start() for _ in range(self.count))
        self.setup = self._first_setup()

    def _start(self) -> tuple[Any, Any]:
        worker = self.actor.remote()
        return worker.start.remote(self.study, self.materials, Path.cwd()), worker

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
                running[worker.measure.remote(shard, today)] = worker, shard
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
        if (result := self._result(worker.seconds_for.remote(math.ceil(count / self.count)))) is None:
            return None
        self.idle.append(worker)
        return float(result)

    def sweep(self, advance: Callable[[int, int], None]) -> Sweep:
        """On one worker, since it stops at the first failure and shrinks it."""
        while True:
            if not self.idle:
                self._admit(self._first_setup())
            if (result := self._result(self.idle.pop().sweep.remote())) is not None:
                return Sweep.model_validate(result)


def _without_dashboard_process(ray: Any) -> AbstractContextManager[object]:
    """With the dashboard and usage statistics both off, Ray still starts a process that asks the cloud metadata
    addresses which provider it is on. Nothing here needs that process, and Ray has no switch for it.
    """
    try:
        node = import_module("ray._private.node").Node
        node.start_api_server  # noqa: B018
    except (ImportError, AttributeError) as error:
        raise VestigeError(
            f"Ray {ray.__version__} has moved `Node.start_api_server`, so vestige cannot keep it from querying cloud "
            "metadata. Install an earlier Ray, or run without --workers and --ray"
        ) from error
    return patch.object(node, "start_api_server")


@contextmanager
def ray_session(study: Settings) -> Iterator[Any]:
    """Gives the `ray` module, connected."""
    if find_spec("ray") is None:
        raise VestigeError("--workers and --ray need Ray: install vestige with its `ray` extra")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not study.ray:
        # Otherwise Ray finds its address by a route to 8.8.8.8, and listens on it.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    ours = not ray.is_initialized()
    local = {
        "include_dashboard": False,
        "object_store_memory": 2**28,
        "num_cpus": max(os.cpu_count() or 1, study.workers or 1),
    }
    try:
        with _without_dashboard_process(ray):
            if ours:
                ray.init(
                    study.ray or "local",
                    logging_level="error",
                    log_to_driver=False,
                    **({} if study.ray else local),
                )
    except (ConnectionError, ValueError) as error:
        raise VestigeError(f"cannot start or reach Ray: {error}") from error
    try:
        yield ray
    finally:
        if ours:
            ray.shutdown()


@contextmanager
def ray_source(study: Settings, materials: Materials) -> Iterator[RaySource]:
    with ray_session(study) as ray:
        yield RaySource(ray, study, materials)
