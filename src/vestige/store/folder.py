"""Reading and writing a run folder. Rows are appended as they come, so a kill loses only work in hand."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel

from vestige.errors import VestigeError
from vestige.files import OWNER_FILE, OWNER_FOLDER, parse, write_atomically
from vestige.store.item import Item
from vestige.store.records import Manifest, Row
from vestige.store.summary import Summary

MANIFEST, ITEMS, ROWS, SUMMARY, REPORT = (
    "manifest.json",
    "items.jsonl",
    "rows.jsonl",
    "summary.json",
    "report.html",
)
FILES = (MANIFEST, ITEMS, ROWS, SUMMARY, REPORT)
ERROR = "error.txt"
"""The whole of an error that may quote a chat."""
_LOCK, _GITIGNORE = ".lock", ".gitignore"

Record = TypeVar("Record", bound=BaseModel)


@dataclass(frozen=True)
class Run:
    manifest: Manifest
    items: list[Item]
    rows: list[Row]
    """Those of items that were finished."""


class _Ending(BaseModel):
    verdict: str


def _lines(schema: type[Record], path: Path) -> list[Record]:
    with path.open("rb") as file:
        # A last line with no line end was torn by a kill or a full disk.
        whole = ((number, line) for number, line in enumerate(file, 1) if line.endswith(b"\n") and line.strip())
        return [parse(schema, line, f"{path}, line {number}") for number, line in whole]


def _dump(records: Iterable[BaseModel]) -> str:
    return "".join(record.model_dump_json(exclude_none=True) + "\n" for record in records)


def read_manifest(path: Path) -> Manifest:
    if not (path / MANIFEST).is_file():
        raise VestigeError(f"{path} is not a run folder: it has no {MANIFEST}")
    return parse(Manifest, (path / MANIFEST).read_bytes(), path / MANIFEST)


def first_format_protocol(path: Path) -> dict[str, Any] | None:
    """The settings of a run there that began in format 1. It is resumed with the defaults that it had."""
    manifest = read_manifest(path) if (path / MANIFEST).is_file() else None
    return manifest.study.protocol() if manifest and "few_state_items" not in manifest.study.model_fields_set else None


def read_items(path: Path) -> list[Item]:
    return _lines(Item, path / ITEMS) if (path / ITEMS).exists() else []


def read_run(path: Path) -> Run:
    manifest, items = read_manifest(path), read_items(path)
    rows = _lines(Row, path / ROWS) if (path / ROWS).exists() else []
    keys = Counter((row.item, row.distance, row.arm, row.probe) for row in rows)
    if repeated := next((key for key, count in keys.items() if count > 1), None):
        raise VestigeError(f"{path / ROWS}: the {repeated[3]} row of an item in {repeated[2]} is there twice")
    counts = Counter(row.item for row in rows)
    unfinished = {row.item for row in rows if counts[row.item] < row.rows_in_item}
    return Run(manifest, items, [row for row in rows if row.item not in unfinished])


def identity(manifest: Manifest) -> dict[str, object]:
    """All that must be equal for the rows of two runs of the command to belong together."""
    settings = manifest.study.protocol()
    settings |= manifest.hashes
    for name in ("study", "model", "revision", "tokenizer", "device", "device_map"):
        settings.pop(name, None)
    return settings | {
        "model": manifest.fingerprint,
        "kernels": manifest.kernels,
        "versions": manifest.versions,
        "layer order": manifest.layer_order,
    }  # fmt: skip


def differences(old: Manifest, new: Manifest) -> list[str]:
    before, after = identity(old), identity(new)
    return sorted(name for name in before.keys() | after.keys() if before.get(name) != after.get(name))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the folder against other processes. The system frees the lock however this one ends."""
    lock = FileLock(path / _LOCK, timeout=0, mode=OWNER_FILE)
    try:
        lock.acquire()
    except Timeout:
        raise VestigeError(f"another vestige process is using {path}") from None
    try:
        yield
    finally:
        lock.release()


def make_private(path: Path) -> None:
    """Create the folder if need be, close it and its files to other users, and have git ignore it."""
    path.mkdir(OWNER_FOLDER, parents=True, exist_ok=True)
    # A mounted folder may belong to someone else. Each file is still written for its owner alone.
    for own in (path, *(path / name for name in (*FILES, _LOCK))):
        with suppress(FileNotFoundError, PermissionError):
            own.chmod(OWNER_FOLDER if own == path else OWNER_FILE)

    ignore = path / _GITIGNORE
    if not ignore.exists():
        write_atomically(ignore, "*\n", owner_only=True)
    elif not {b"*", f"/{ITEMS}".encode()} & set(ignore.read_bytes().splitlines()):  # It is the user's own.
        with ignore.open("a", encoding="utf-8") as file:
            file.writelines(f"\n/{name}" for name in (*FILES, ERROR, f"{_LOCK}\n"))


def require_usable(path: Path, sign: str = MANIFEST, what: str = "run") -> None:
    """Refuse a path that holds anything but a run, which is known by the file `sign`."""
    if path.exists() and not (path / sign).is_file():
        if not path.is_dir():
            raise VestigeError(f"{path} is a file, not a folder")
        if any(not entry.name.startswith(".") for entry in path.iterdir()):
            raise VestigeError(f"{path} holds files but no {what}: choose an empty or new folder")


def stored_progress(path: Path, manifest: Manifest) -> tuple[Manifest, list[Row]]:
    """The manifest to go on with, and the rows that the locked folder holds. One with no rows is free to use."""
    if not (path / MANIFEST).exists() or not (old := read_run(path)).rows:
        return manifest, []
    if "items" in old.manifest.shared_hashes:
        raise VestigeError(
            f"{path} holds an unpacked bundle, which has no chats, so the run cannot be resumed. Choose another folder"
        )
    if changed := differences(old.manifest, manifest):
        raise VestigeError(f"{path} holds another run: it differs in {', '.join(changed)}. Choose another folder")
    # A self-check that failed in any part of it taints the run. All else stays: a registration cannot follow the data.
    gates = old.manifest.gates if all(check.passed for check in manifest.gates) else manifest.gates
    return old.manifest.model_copy(update={"gates": gates, "format": manifest.format}), old.rows


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_atomically(path / MANIFEST, manifest.model_dump_json(indent=1), owner_only=True)


def write_results(path: Path, summary: Summary, page: str) -> None:
    write_atomically(path / REPORT, page, owner_only=True)
    write_atomically(path / SUMMARY, summary.model_dump_json(indent=1), owner_only=True)


def begin(path: Path, manifest: Manifest, items: list[Item], rows: list[Row]) -> None:
    """Write the folder as it stands before any new row, without what a kill may have torn."""
    for derived in (SUMMARY, REPORT, ERROR):
        (path / derived).unlink(missing_ok=True)
    write_manifest(path, manifest)
    write_atomically(path / ITEMS, _dump(items), owner_only=True)
    write_atomically(path / ROWS, _dump(rows), owner_only=True)


def is_finished(path: Path) -> bool:
    return (path / SUMMARY).exists() and parse(
        _Ending, (path / SUMMARY).read_bytes(), path / SUMMARY
    ).verdict != "partial"


def append(path: Path, rows: list[Row]) -> None:
    """Store all the rows of some items."""
    counts = Counter(row.item for row in rows)
    rows = sorted(rows, key=lambda row: row.item)
    with (path / ROWS).open("ab") as file:
        file.write(_dump(row.model_copy(update={"rows_in_item": counts[row.item]}) for row in rows).encode())
        file.flush()
        os.fsync(file.fileno())
