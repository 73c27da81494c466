"""Freezes a study, its items and its rules by hash before there is any data."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vestige.errors import VestigeError
from vestige.files import parse, read_text, write_atomically
from vestige.payloads.forms import ANY_FORM
from vestige.store.item import item_hashes
from vestige.store.settings import Registration, Settings
from vestige.store.withheld import shared_protocol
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


def _asked_as_in_format_2(materials: Materials) -> Materials:
    """A value of no known kind had another question, and registered hashes cover it."""
    items = [
        item.model_copy(update={"question": item.question.replace(ANY_FORM.question, "What is the custom?")})
        if item.messages and item.payload == ANY_FORM.name
        else item
        for item in materials.items
    ]
    return replace(materials, items=items, hashes=materials.hashes | item_hashes(items))


def gather_as(
    registered: Registration | None, study: Settings, callables: frozenset[str] = frozenset(), tokenizer: Any = None
) -> Materials:
    """A study keeps to the items that it was registered with, where this release would make others of its file."""
    today = gather(study, callables, tokenizer)
    if registered and study.items and today.hashes != registered.hashes:
        # It may have been registered with a file of fewer items than its N.
        once = gather(study, callables, tokenizer, reuse=False)
        versions = (once, _asked_as_in_format_2(once), _asked_as_in_format_2(today))
        return next((version for version in versions if version.hashes == registered.hashes), today)
    return today


def register(study_file: Path) -> Registration:
    old = find(study_file)
    study = make_study(study_file, {}, old.protocol if old else None)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    materials = gather_as(old, study)
    new = Registration(
        time=now, protocol=shared_protocol(study.protocol(), study, materials.items), hashes=materials.hashes
    )
    if old:
        if (shared_protocol(old.protocol, study, materials.items), old.hashes) != (new.protocol, new.hashes):
            raise VestigeError(
                f"{study_file} was registered at {old.time} and has changed since. "
                "Audit it to have the changes labelled post-data, or register a copy as a new study"
            )
        return old
    new = new.model_copy(update={"sha256": new.expected_sha256()})
    write_atomically(path_beside(study_file), new.model_dump_json(indent=1))
    return new
