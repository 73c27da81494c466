"""Freezes a study, its items and its rules by hash before there is any data."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from vestige.errors import VestigeError
from vestige.files import digest, parse, read_text, write_atomically
from vestige.study import arm_names
from vestige.study.materials import gather
from vestige.study.study import HOW_ONLY, Study, make_study


class Registration(BaseModel):
    format: Literal[1] = 1
    time: str
    protocol: dict[str, Any]
    hashes: dict[str, str]
    sha256: str = ""

    def expected_sha256(self) -> str:
        return digest(self.model_dump(exclude={"sha256"}))


def protocol(study: Study) -> dict[str, Any]:
    """The settings that can change a result. Files count by their hashes, not by their paths.

    Settings at their defaults are left out, so that a release that adds one changes no hash.
    """
    settings = study.model_dump(mode="json", exclude={*HOW_ONLY, "items", "filler"}, exclude_defaults=True)
    return settings | {
        "redaction": arm_names.row_name(study.redaction),
        "arms": sorted(map(arm_names.row_name, study.arms)),
        "payloads": sorted(study.payloads),
        "distances": study.all_distances,
        "probes": sorted(study.probes),
        "rules": study.rules and study.rules.model_dump(),
    }


def path_beside(study_file: Path) -> Path:
    return study_file.with_suffix(".registration.json")


def find(study_file: Path | None) -> Registration | None:
    if study_file is None or not (path := path_beside(study_file)).exists():
        return None
    registration = parse(Registration, read_text(path), path)
    if registration.sha256 != registration.expected_sha256():
        raise VestigeError(f"{path}: it was edited after it was written")
    return registration


def register(study_file: Path) -> Registration:
    study = make_study(study_file, {})
    now = datetime.now(UTC).isoformat(timespec="seconds")
    new = Registration(time=now, protocol=protocol(study), hashes=gather(study).hashes)
    if old := find(study_file):
        if (old.protocol, old.hashes) != (new.protocol, new.hashes):
            raise VestigeError(
                f"{study_file} was registered at {old.time} and has changed since. "
                "Audit it to have the changes labelled post-data, or register a copy as a new study"
            )
        return old
    new.sha256 = new.expected_sha256()
    write_atomically(path_beside(study_file), new.model_dump_json(indent=1))
    return new
