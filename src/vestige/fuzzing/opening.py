"""Opens the target that a run's settings name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vestige.errors import VestigeError
from vestige.fuzzing.manager.loading import manager_target
from vestige.fuzzing.options import Options
from vestige.fuzzing.server.opening import server_target
from vestige.fuzzing.target import Target

_SERVER_ONLY = ("tokenizer", "dedicated", "server_kind", "slot_dir", "request_fields", "server_timeout")


@contextmanager
def opened(options: Options, given: Any = None, model: Any = None) -> Iterator[Target]:
    """`given` and `model` are objects that stand in for the names in `options`."""
    if isinstance(given, Target):
        yield given
    elif options.server:
        if given is not None or model is not None or options.target:
            raise VestigeError("give a server, or a target and its model, not both")
        with server_target(options.model_dump(exclude_none=True)) as server:
            yield server
    elif name := next((name for name in _SERVER_ONLY if getattr(options, name)), None):
        raise VestigeError(f"{name} needs a server")
    elif given is None and not options.target:
        raise VestigeError("name what to fuzz: FILE.py:CLASS, context, llama.cpp, or --server URL")
    else:
        with manager_target(options, given, model) as target:
            yield target
