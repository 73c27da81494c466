"""The settings of a fuzzing run, and the target that they name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vestige import limits
from vestige.errors import VestigeError
from vestige.files import explain
from vestige.fuzzing.manager.loading import manager_target
from vestige.fuzzing.server.opening import server_target
from vestige.fuzzing.target import Target

_SERVER_ONLY = ("tokenizer", "dedicated", "server_kind", "slot_dir", "request_fields", "server_timeout")


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    target: str | None = None
    scripts: int | None = Field(None, ge=1, le=limits.SCRIPTS)
    seed: int = 0
    max_context: int | None = Field(None, ge=16, le=limits.DISTANCE)
    replay: Path | None = None
    out: Path | None = None
    workers: int | None = Field(None, ge=1, le=1024)
    ray: str | None = None

    model: str | None = None
    backend: str | None = None
    dtype: str | None = None
    device: str | None = None
    device_map: str | None = None
    revision: str | None = None
    trust_remote_code: bool | None = None

    server: str | None = None
    tokenizer: str | None = None
    dedicated: bool | None = None
    server_kind: str | None = None
    slot_dir: Path | None = None
    request_fields: dict[str, Any] | list[str] | None = None
    server_timeout: float | None = None


def checked(given: dict[str, Any]) -> Options:
    try:
        return Options.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise VestigeError(explain(error, Options)) from error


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
