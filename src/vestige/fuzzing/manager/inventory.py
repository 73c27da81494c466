"""An inventory of all that a manager keeps: what can be reached from it and from its `stores()`, files included."""

import bz2
import gzip
import hashlib
import io
import lzma
import mmap
import os
import queue
import random
import re
import sqlite3
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from torch import Tensor

from vestige.engine.reachable import Walk
from vestige.engine.storage import has_memory, memory_digest, whole_storage

Piece = tuple[str, int]
"""A label such as `undo[*].tokens[*]`, and a hash of one value there. It has no index, as a UUID may set the order."""

LARGE_BYTES = 1024
_LONGEST_IN_WINDOWS, _WINDOW = 2**14, 4
_LONGEST_STAMP, _MOST_CHANGES = 256, 4096
_CLOCK_SLACK_SECONDS = 2
_UNPACKERS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"\x78": zlib.decompress,
    b"BZh": bz2.decompress,
    b"\xfd7zXZ": lzma.decompress,
}
_SUBSCRIPT = re.compile(r"(\.values\(\)|\.keys\(\))?\[[^\]]*\]")


@dataclass
class Inventory:
    pieces: Counter[Piece] = field(default_factory=Counter)
    splittable: set[str] = field(default_factory=set)
    """The labels that have text, bytes or arrays."""
    sizes: dict[Piece, int] = field(default_factory=dict)
    """In bytes, for the pieces of large binary values that were split."""
    unreadable: set[str] = field(default_factory=set)


def _split(data: bytes) -> tuple[list[bytes], int | None]:
    """Pieces that stay the same when a neighbour changes its length; and the size to count for each, if not its own."""
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return [word.encode() for word in re.findall(r"[^\W_]+", data.decode())], 0
    if len(data) > _LONGEST_IN_WINDOWS:
        return re.findall(rb"[^\0]+", data), None
    return [data[at : at + _WINDOW] for at in range(len(data))], int(len(data) >= LARGE_BYTES)


def _is_foreign_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") and not isinstance(value, Tensor | np.ndarray)


def _bytes_of(value: Any) -> bytes | None:
    if isinstance(value, str | PurePath):
        return str(value).encode(errors="backslashreplace")
    if isinstance(value, bytes | bytearray | mmap.mmap):
        return bytes(value[:])
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else value.tobytes()
    if isinstance(value, sqlite3.Connection):
        with suppress(sqlite3.OperationalError):  # It has no table yet.
            return value.serialize()
        return b""
    if type(value).__module__.startswith(("_hashlib", "_blake2")):
        return bytes(value.digest())
    return memoryview(value).tobytes() if _is_foreign_array(value) else None


def _is_shared_folder(path: Path) -> bool:
    return any(one.resolve().is_relative_to(path) for one in (Path(tempfile.gettempdir()), Path.cwd(), Path.home()))


def _is_own_path(value: object) -> bool:
    return isinstance(value, str) and os.path.isabs(value) and not _is_shared_folder(Path(value))  # noqa: PTH117


def _files_under(path: Path) -> Iterator[Path]:
    """Through links too, and each folder once."""
    seen = set()
    for folder, inner, names in os.walk(path, followlinks=True):
        seen.add(Path(folder).resolve())
        inner[:] = [name for name in inner if Path(folder, name).resolve() not in seen]
        yield from (Path(folder, name) for name in (*inner, *names))


def _unpacked(data: bytes) -> bytes:
    """In compressed data, one timestamp changes all that follows it."""
    for magic, unpack in _UNPACKERS.items():
        if data.startswith(magic):
            with suppress(OSError, EOFError, ValueError, zlib.error, lzma.LZMAError):
                return unpack(data)
    return data


class InventoryTaker:
    """For one play, and first asked when the manager is new. It takes values under `split` in small pieces."""

    def __init__(self, skip: list[object], split: set[str]) -> None:
        self._skip, self._split = skip, split
        self._since = time.time() - _CLOCK_SLACK_SECONDS
        self._is_first, self._old_files = True, set[tuple[Path, int]]()
        self._when_new: dict[str, bytes] = {}

    def of(self, own: Iterable[tuple[str, object]], stores: Iterable[tuple[str, object]]) -> Inventory:
        self._inventory, self._memories, self._paths = Inventory(), set[object](), set[Path]()
        walk = Walk(self._skip, _is_foreign_array)
        for roots, is_declared in ((stores, True), (own, False)):
            for root_label, root in roots:
                for name, value, content in walk.of("", root):
                    if value is not ...:
                        # Text deep within a store may be a path by chance, such as "/".
                        is_path = is_declared and (isinstance(value, PurePath) or not name or _is_own_path(value))
                        self._add(root_label + _SUBSCRIPT.sub("[*]", name), value, content, is_path)
        self._is_first = False
        return self._inventory

    def _add(self, label: str, value: Any, content: bytes | None, is_declared: bool) -> None:
        try:
            data = _bytes_of(value)
        except (ValueError, sqlite3.ProgrammingError):  # It is closed.
            return
        if data is not None:
            self._add_bytes(label, data)
        elif content is not None:
            self._inventory.pieces[label, hash(content)] += 1
        elif not _is_empty_or_a_file(value):
            self._inventory.unreadable.add(f"{label} ({type(value).__name__})")
        if has_memory(value):
            self._add_memory(label, value)

        if isinstance(value, io.IOBase) and not value.closed and content is None:
            value.flush()
            # A temporary file may have no name but its descriptor.
            self._add_file(f"the file of {label}", Path(f"/dev/fd/{value.fileno()}"))
        elif isinstance(value, PurePath | str) and value and os.path.exists(value):  # noqa: PTH110
            self._add_files(f"the files of {label}", Path(value).resolve(), is_declared)

    def _add_bytes(self, label: str, data: bytes) -> None:
        self._inventory.splittable.add(label)
        if label not in self._split:
            self._inventory.pieces[label, hash(hashlib.sha256(data).digest())] += 1
            return
        parts, size = _split(_unpacked(data))
        pieces = [(label, hash(part)) for part in parts]
        self._inventory.pieces.update(pieces)
        sizes = (len(part) if size is None else size for part in parts)
        self._inventory.sizes.update(zip(pieces, sizes, strict=True))
        self._add_changes(label, data)

    def _add_changes(self, label: str, data: bytes) -> None:
        """A table of counts that outlives the manager grows in a repeat too, but only at the same places."""
        if self._is_first:
            self._when_new[label] = data
        elif len(data) == len(old := self._when_new.get(label, b"")) > _LONGEST_STAMP:
            changed = np.flatnonzero(np.frombuffer(data, np.uint8) != np.frombuffer(old, np.uint8)) // _WINDOW
            places = np.unique(changed)[:_MOST_CHANGES].tolist()
            self._inventory.pieces.update((f"the places that changed in {label}", place) for place in places)

    def _add_memory(self, label: str, tensor: Tensor) -> None:
        """All of its storage, and once, however many views of a pool there are."""
        storage = tensor.untyped_storage()
        if (key := (storage.device, storage.data_ptr(), storage.nbytes())) in self._memories:
            return
        self._memories.add(key)
        if label in self._split:
            self._add_bytes(label, whole_storage(tensor).cpu().numpy().tobytes())
        else:
            self._inventory.splittable.add(label)
            self._inventory.pieces[label, hash(memory_digest(tensor))] += 1

    def _add_files(self, label: str, path: Path, is_declared: bool) -> None:
        """A path that `stores()` does not give counts only if this play has changed it, and it is no shared folder."""
        if not is_declared and (path.stat().st_ctime < self._since or _is_shared_folder(path)):
            return
        for file in _files_under(path) if path.is_dir() else [path]:
            if file not in self._paths and self._add_file(label, file):
                self._add_bytes(f"the names of {label}", os.fsencode(file.relative_to(path)))
            self._paths.add(file)

    def _add_file(self, label: str, file: Path) -> bool:
        """Whether it counts. One that earlier plays left, and this one has not touched, does not."""
        try:
            status = file.stat()
            if self._is_first and status.st_ctime < self._since:
                self._old_files.add((file, status.st_ctime_ns))
            if not file.is_file() or (file, status.st_ctime_ns) in self._old_files:
                return False
            self._add_bytes(label, file.read_bytes())
        except FileNotFoundError:
            return False
        except OSError as error:
            self._inventory.unreadable.add(f"{label} ({error.strerror})")
        return True


def _is_empty_or_a_file(value: object) -> bool:
    if isinstance(value, queue.SimpleQueue):
        return value.empty()
    # A capsule is how numpy's generators point to their state, which is read through them.
    is_generator = isinstance(value, random.SystemRandom) or repr(value).startswith('<capsule object "BitGenerator"')
    return is_generator or isinstance(value, io.IOBase | sqlite3.Cursor)
