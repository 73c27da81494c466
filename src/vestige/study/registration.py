"""Freezes a study, its items and its rules by hash before there is any data."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vestige.errors import VestigeError
from vestige.files import parse, read_text, write_atomically
from vestige.store.settings import Registration, Settings
from vestige.study.materials import Materials, gather
from vestige.study.study import make_study


def path_beside(study_file: Path) -> Path:
    return study_file.with_suffix(".registration.json")


def find(study_file: Path | None) -> Registration | None:
    if study_file is None or not (path := path_beside(study_file)).exists():
        return None
    registration = parse(Registration, read_text(path), path)
    if registration.sha256 != registration.expected_sha256():
        raise VestigeError(f"{path}: it was edited after it was written")
    return registration


def gather_as(
    registered: Registration | None, study: Settings, callables: frozenset[str] = frozenset(), tokenizer: Any = None
) -> Materials:
    """A study that was registered with a file of fewer items than its N keeps to those."""
    if (
        registered
        and study.items
        and (once := gather(study, callables, tokenizer, reuse=False)).hashes == registered.hashes
    ):
        return once
    return gather(study, callables, tokenizer)


def register(study_file: Path) -> Registration:
    old = find(study_file)
    study = make_study(study_file, {}, old.protocol if old else None)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    new = Registration(time=now, protocol=study.protocol(), hashes=gather_as(old, study).hashes)
    if old:
        if (old.protocol, old.hashes) != (new.protocol, new.hashes):
            raise VestigeError(
                f"{study_file} was registered at {old.time} and has changed since. "
                "Audit it to have the changes labelled post-data, or register a copy as a new study"
            )
        return old
    new = new.model_copy(update={"sha256": new.expected_sha256()})
    write_atomically(path_beside(study_file), new.model_dump_json(indent=1))
    return new
