"""Spreads a run's scripts over Ray actors, one model each."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vestige.auditing.cluster import Worker, actors, ray_session
from vestige.errors import VestigeError
from vestige.fuzzing.manager.loading import model_settings
from vestige.fuzzing.opening import opened
from vestige.fuzzing.options import Options
from vestige.fuzzing.search import Search, SearchResult

_SCRIPTS_AT_A_TIME = 4


class _Worker(Worker):
    def start(self, options: Options, folder: Path) -> int:
        if folder.is_dir():
            os.chdir(folder)
        self.stack = ExitStack()
        self.search = Search(self.stack.enter_context(opened(options)), options.seed)
        return options.scripts or self.search.target.default_scripts

    def run(self, numbers: range) -> int:
        for number in numbers:
            self.search.run(number)
        return len(numbers)

    def findings(self) -> SearchResult:
        return self.search.findings()

    def concluded(self, others: list[SearchResult]) -> SearchResult:
        return self.search.concluded(others)


def spread(options: Options, advance: Callable[[int, int], None]) -> SearchResult:
    study = model_settings(options).model_copy(update={"workers": options.workers, "ray": options.ray})
    with ray_session(study) as ray:

        def result(reference: Any) -> Any:
            try:
                found = ray.get(reference)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                raise VestigeError(f"a Ray worker died: {error}") from error
            if isinstance(found, VestigeError):
                raise found
            return found

        count, actor = actors(ray, _Worker, study)
        workers = [actor.remote() for _ in range(count)]
        total = max(map(result, [worker.call.remote("start", options, Path.cwd()) for worker in workers]))

        waiting = deque(range(total)[at : at + _SCRIPTS_AT_A_TIME] for at in range(0, total, _SCRIPTS_AT_A_TIME))
        idle, running, done = list(workers), dict[Any, Any](), 0
        while waiting or running:
            while waiting and idle:
                worker = idle.pop()
                running[worker.call.remote("run", waiting.popleft())] = worker
            (reference,), _ = ray.wait(list(running))
            idle.append(running.pop(reference))
            done += result(reference)
            advance(done, total)

        others = [result(worker.call.remote("findings")) for worker in workers[1:]]
        findings: SearchResult = result(workers[0].call.remote("concluded", others))
        return findings
