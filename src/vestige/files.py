"""Reading users' files, and writing ours so that a crash leaves the old version or the new."""

import hashlib
import json
import os
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from vestige import limits
from vestige.errors import VestigeError, unknown

Record = TypeVar("Record", bound=BaseModel)

OWNER_FILE, OWNER_FOLDER = 0o600, 0o700


def read_text(path: Path) -> str:
    """The text of a user's file, without a byte-order mark and with line ends as `\\n`."""
    try:
        if path.stat().st_size > limits.FILE_BYTES:
            raise VestigeError(f"{path}: larger than the limit of {limits.FILE_BYTES // 2**20} MiB")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise VestigeError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise VestigeError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8") from error
    if "\0" in text:
        raise VestigeError(f"{path}: holds NUL bytes, so it is not UTF-8 text. Save the file as UTF-8")
    return text


def _schema_at(schema: type[BaseModel], place: list[int | str]) -> type[BaseModel]:
    """The schema of a nested record, whose field holds one, an optional one or a tuple of them."""
    for name in place:
        if isinstance(name, str):
            declared: Any = schema.model_fields[name].annotation
            schema = (get_args(declared) or (declared,))[0]
    return schema


def explain(error: ValidationError, schema: type[BaseModel]) -> str:
    """The most telling fault of a validation, in one line."""
    # A misspelt key also makes a required one missing; the spelling is the cause.
    fault = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    where = ".".join(str(part) for part in fault["loc"])
    if fault["type"] == "extra_forbidden":
        *within, key = fault["loc"]
        cause = unknown("key", str(key), _schema_at(schema, within).model_fields)
        return f"in {'.'.join(map(str, within))}: {cause}" if within else cause
    message = fault["msg"].removeprefix("Value error, ")
    return f"{where}: {message}" if where else message


def parse(schema: type[Record], text: str | bytes, source: object) -> Record:
    """One JSON record, or an error that names `source`."""
    try:
        return schema.model_validate_json(text)
    except ValidationError as error:
        raise VestigeError(f"{source}: {explain(error, schema)}") from error


def write_atomically(path: Path, text: str, *, owner_only: bool = False) -> None:
    """With `owner_only`, nobody else can open the file at any moment."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.unlink(missing_ok=True)  # One that a kill left would keep its mode.
        opener = partial(os.open, mode=OWNER_FILE if owner_only else 0o666)
        with open(draft, "x", encoding="utf-8", newline="\n", opener=opener) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def digest(value: Any) -> str:
    """SHA-256 of JSON-like data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
