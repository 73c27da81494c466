"""`vestige.fuzz()`."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from vestige import __version__
from vestige.auditing.run import progress_bar
from vestige.errors import VestigeError
from vestige.fuzzing import folder, report
from vestige.fuzzing.opening import opened
from vestige.fuzzing.options import Options, checked
from vestige.fuzzing.records import FuzzSummary
from vestige.fuzzing.script import Script, read_script
from vestige.fuzzing.search import Search, SearchResult
from vestige.fuzzing.target import Target
from vestige.fuzzing.workers import spread
from vestige.study.study import model_name


@dataclass(frozen=True, repr=False)
class FuzzResult:
    summary: FuzzSummary
    folder: Path

    @property
    def passed(self) -> bool:
        return self.summary.verdict == "passed"

    @property
    def unmet(self) -> str | None:
        """Why it did not pass, with the code that repeats each fault."""
        return report.unmet(self.summary)

    def __repr__(self) -> str:
        return f"FuzzResult({self.summary.verdict}, {self.folder})"


def _search(
    target: Target, options: Options, script: Script | None, advance: Callable[[int, int], None]
) -> SearchResult:
    search = Search(target, options.seed)
    if script:
        if script.dialect != target.dialect:
            raise VestigeError(f"{options.replay}: this script is for a {script.dialect}, not for a {target.dialect}")
        try:
            target.require_playable(script)
        except VestigeError as error:
            raise VestigeError(f"{options.replay}: {error}") from error
        search.replay(script)
    else:
        total = options.scripts or target.default_scripts
        for number in range(total):
            if target.is_spent():
                break
            search.run(number)
            advance(number + 1, total)
    return search.concluded()


def fuzz(target: Any = None, *, model: Any = None, progress: bool = True, **settings: Any) -> FuzzResult:
    """Play random scripts of cache operations on a target, and write a run folder.

    `target` is a cache manager's class, `FILE.py:CLASS`, `MODULE:CLASS` or `context`. `model` is a name, a folder or
    a loaded model. `settings` are the command's options, such as `scripts`, `seed`, `replay` and `out`.
    Raises `VestigeError` on bad input; a fault is a result, not an error.
    """
    if isinstance(model, str | Path):
        settings["model"], model = model_name(model), None
    if isinstance(target, str):
        settings["target"], target = target.strip(), None
    options = checked(settings)
    script = read_script(options.replay) if options.replay else None
    folder.require_usable(options)

    console = Console(stderr=True, quiet=not progress)
    with ExitStack() as stack:
        if (options.workers or options.ray) and not (script or options.server):
            if not options.target or model is not None:
                raise VestigeError("Ray workers load the manager and the model themselves: give their names")
            search = partial(spread, options)
        else:
            search = partial(_search, stack.enter_context(opened(options, target, model)), options, script)
        advance, began = stack.enter_context(progress_bar("scripts", console)), time.perf_counter()
        found = search(advance)
        seconds = time.perf_counter() - began

    summary = FuzzSummary(
        vestige=__version__,
        verdict="failed" if found.groups else "undecided" if found.coverage.undecided else "passed",
        about=found.about,
        seed=options.seed,
        coverage=found.coverage,
        faults=found.groups,
        seconds=seconds,
        seconds_in_target=found.seconds_in_target,
    )
    return FuzzResult(summary, folder.write(options, summary))
