"""llama-server's saved slots, in a folder that the audit can read too."""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vestige.errors import VestigeError
from vestige.servers.adapter import Adapter
from vestige.servers.client import RefusedError


class SlotFiles:
    def __init__(self, adapter: Adapter, folder: Path) -> None:
        if adapter.slot is None:
            raise VestigeError("--slot-dir needs llama-server's own endpoint, and a slot other than id_slot=-1")
        if not folder.is_dir():
            raise VestigeError(f"--slot-dir: {folder} is not a folder")
        self._adapter, self._folder = adapter, folder

    @contextmanager
    def saved(self) -> Iterator[Path]:
        """The probe's slot, in a file of a new name. That file alone is deleted afterwards."""
        path = self._folder / f"vestige-{secrets.token_hex(16)}.bin"
        try:
            try:
                self._adapter.act_on_slot("save", filename=path.name)
            except RefusedError as error:
                raise VestigeError(f"--slot-dir needs a server that runs with --slot-save-path: {error}") from None
            if not path.is_file():
                raise VestigeError(
                    f"the server saved {path.name}, and it is not in {self._folder}. "
                    "Give the folder of its --slot-save-path, and delete that file there"
                )
            yield path
        finally:
            path.unlink(missing_ok=True)

    def digest(self) -> str:
        try:
            with self.saved() as path, path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise VestigeError(f"--slot-dir: cannot read and delete {error.filename}: {error.strerror}") from error
