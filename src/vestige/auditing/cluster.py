"""Starts or joins a Ray cluster, and sizes the actors. The audit and the fuzzer both use it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from vestige.errors import VestigeError
from vestige.store.settings import AUTO, Settings


class Worker:
    def call(self, method: str, *arguments: Any) -> Any:
        """Errors that are the user's come back as values: Ray would wrap them in a traceback of its own."""
        try:
            return getattr(self, method)(*arguments)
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


def actors(ray: Any, worker: type[Worker], study: Settings) -> tuple[int, Any]:
    """How many to start, and their actor class."""
    count, cpus, gpus = shares([node["Resources"] for node in ray.nodes() if node["Alive"]], study)
    return count, ray.remote(worker).options(num_cpus=cpus, num_gpus=gpus)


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
