"""The settings of a fuzzing run."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vestige import limits
from vestige.errors import VestigeError
from vestige.files import explain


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
