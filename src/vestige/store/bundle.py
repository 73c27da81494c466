"""A finished run as a zip with checksums."""

import hashlib
import zipfile
import zlib
from pathlib import Path

from vestige import limits
from vestige.errors import VestigeError
from vestige.store import folder

CHECKSUMS = "SHA256SUMS"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def pack(run: Path, target: Path) -> str:
    """Zip the folder's files as they are. Returns the zip's own SHA-256."""
    if target.exists() and not zipfile.is_zipfile(target):
        raise VestigeError(f"{target} exists and is not a zip")
    draft = target.with_name(f".{target.name}.tmp")
    try:
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
            for name in folder.FILES:
                archive.write(run / name, name)
            archive.writestr(CHECKSUMS, "".join(f"{sha256(run / name)}  {name}\n" for name in folder.FILES))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return sha256(target)


def unpack(bundle: Path, into: Path) -> None:
    """Only the known names are written, and no more than the sizes that they declare."""
    expected = (*folder.FILES, CHECKSUMS)
    try:
        with zipfile.ZipFile(bundle) as archive:
            names = archive.namelist()
            if stray := next((name for name in names if name not in expected or names.count(name) > 1), None):
                raise VestigeError(f"{bundle}: {stray!r} does not belong in a bundle, or is in it twice")
            if missing := [name for name in expected if name not in names]:
                raise VestigeError(f"{bundle}: it lacks {missing[0]}")
            if sum(entry.file_size for entry in archive.infolist()) > limits.BUNDLE_BYTES:
                raise VestigeError(f"{bundle}: it unpacks to more than the limit of {limits.BUNDLE_BYTES // 2**30} GiB")
            # Python inflates other methods without a bound, whatever size they declare.
            if any(
                entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in archive.infolist()
            ):
                raise VestigeError(f"{bundle}: it is compressed with a method other than deflate")
            archive.extractall(into)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise VestigeError(f"{bundle}: not a readable zip: {error}") from error
