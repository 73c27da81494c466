"""A run's settings and manifest as they may be shared: with no absolute path, and no id or text of a user's chats."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from vestige.files import digest
from vestige.store.item import Item
from vestige.store.records import Cause, Manifest, Sweep
from vestige.store.settings import Settings

WITHHELD = "…"
"""Stands where text was left out."""

_SHARED_ID = re.compile(r"withheld-\d+")
_FRAME_FOLDER = re.compile(r'(?<=File ")[^"\n]*[/\\]')
_ABSOLUTE_FOLDER = re.compile(r"""(?<![^\s'"(=\[])(?:/|[A-Za-z]:\\)(?:[^\s/\\'"]+[/\\]+)+""")
_FRAME = re.compile(r'^  File ".*", line \d+, in .*\n(?:    .*\n)*', re.MULTILINE)


def holds_users_text(study: Settings) -> bool:
    """Whether the model reads text from a user's file, and so may repeat it."""
    return bool(study.items or study.filler)


def shared_ids(ids: Iterable[str]) -> dict[str, str]:
    """A stand-in for each id. They sort as the ids do, since resampling takes the items in that order."""
    ordered = sorted(set(ids))
    return {own: f"withheld-{rank:0{len(str(len(ordered)))}}" for rank, own in enumerate(ordered, 1)}


def places(items: list[Item]) -> dict[str, str]:
    """How a report points to each item of a user's file. Earlier releases did not store its line."""
    return {item.id: item.where or f"item {number}" for number, item in enumerate(items, 1)}


def without_folder(path: str) -> str:
    return f"{WITHHELD}/{PurePath(path).name}" if PurePath(path).is_absolute() else path


def frames_without_folders(text: str) -> str:
    return _FRAME_FOLDER.sub("", text)


def without_exception_message(text: str) -> str:
    """Of "NAME raised:" and a traceback, only the lines of code and the exception's type."""
    what, raised, told = text.partition(" raised:\n")
    if not raised:
        return text
    # That one error is ours, and says what to do.
    unindented = re.search(r"^(?:vestige\.errors\.OneSpanError: .*|\S[\w.]*)", told, re.MULTILINE)
    frames = "".join(_FRAME.findall(told[: unindented.start() if unindented else 0]))
    return f"{what}{raised}{frames_without_folders(frames)}{unindented[0] if unindented else ''}"


def _checkpoint(name: str) -> str:
    """With a hash of its folder, so that a registration still tells two checkpoints of one name apart."""
    path = PurePath(name)
    return f"<folder {digest(str(path.parent))[:8]}>/{path.name}" if path.is_absolute() else name


def shared_protocol(protocol: dict[str, Any], study: Settings, items: list[Item]) -> dict[str, Any]:
    """`protocol` is the study's own or a registration's. One that is already fit to share stays as it is."""
    shared = {name: _checkpoint(protocol[name]) for name in ("model", "tokenizer", "receiver") if protocol.get(name)}
    if study.items and (patterns := protocol.get("leave_out")) and not all(map(_SHARED_ID.fullmatch, patterns)):
        leaves_out = Settings(leave_out=patterns).leaves_out
        shared_left_out = [new for own, new in shared_ids(item.id for item in items).items() if leaves_out(own)]
        return protocol | shared | {"leave_out": shared_left_out}
    return protocol | shared


def _shared_study(study: Settings, items: list[Item]) -> Settings:
    changed = shared_protocol(study.model_dump(include={"model", "tokenizer", "receiver", "leave_out"}), study, items)
    changed["leave_out"] = tuple(changed["leave_out"])
    changed |= {name: Path(path.name) for name in ("items", "filler", "slot_dir") if (path := getattr(study, name))}
    changed |= {
        name: without_folder(path) for name in ("redaction", "scrubber", "relay") if (path := getattr(study, name))
    }
    return study.model_copy(update=changed | {"arms": tuple(map(without_folder, study.arms))})


def shared_cause(cause: Cause, study: Settings) -> Cause:
    text, texts = cause.text, cause.texts
    if study.items and study.scrubber:  # Earlier releases stored what a scrubber left, lost and raised.
        text = WITHHELD if cause.code == "text-lost" else without_exception_message(text)
        texts = texts and (WITHHELD, WITHHELD)
    text = _ABSOLUTE_FOLDER.sub(f"{WITHHELD}/", frames_without_folders(text))
    return cause.model_copy(update={"text": text, "texts": texts})


def _shared_sweep(sweep: Sweep, study: Settings) -> Sweep:
    failures = [
        failure.model_copy(update={"causes": [shared_cause(cause, study) for cause in failure.causes]})
        for failure in sweep.failures
    ]
    return sweep.model_copy(update={"failures": failures})


def shared_manifest(manifest: Manifest, items: list[Item]) -> Manifest:
    study = _shared_study(manifest.study, items)
    registration, shared_hashes = manifest.registration, manifest.shared_hashes
    if registration and (protocol := shared_protocol(registration.protocol, study, items)) != registration.protocol:
        registration = registration.model_copy(update={"protocol": protocol})
        shared_hashes = shared_hashes | {"registration": registration.expected_sha256()}
    place = places(items) if study.items else {}
    return manifest.model_copy(
        update={
            "model": without_folder(manifest.model),
            "study": study,
            "hashes": manifest.hashes | ({"study": digest(study.protocol())} if "study" in manifest.hashes else {}),
            "shared_hashes": shared_hashes,
            "registration": registration,
            "sweep": manifest.sweep and _shared_sweep(manifest.sweep, study),
            "echoes": [echo.model_copy(update={"item": place.get(echo.item, echo.item)}) for echo in manifest.echoes],
        }
    )
