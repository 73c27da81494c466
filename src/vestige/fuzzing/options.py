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
from vestige.fuzzing.target import Target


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
    elif given is None and not options.target:
        raise VestigeError("name what to fuzz: FILE.py:CLASS, or context")
    else:
        with manager_target(options, given, model) as target:
            yield target
