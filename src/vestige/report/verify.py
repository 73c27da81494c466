"""Checks a bundle or a run folder against its own rows."""

import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vestige.analysis.sharing import shared_run
from vestige.files import digest, parse
from vestige.report import html
from vestige.report.publish import summarise, summarise_with_text
from vestige.store import folder
from vestige.store.bundle import CHECKSUMS, sha256, unpack
from vestige.store.folder import Run
from vestige.store.item import item_hashes
from vestige.store.summary import Summary
from vestige.store.withheld import holds_users_text

_WORDING = re.compile(
    r"\.(headline|planted|sentence|advice|notes|reason|written_by|changes)$|\.(server\.|scenarios\[).*\.detail$|\.conditions\[\d+\]\.(name|found)$"
)
"""Compared only by the code that wrote them: another release may word them differently."""
_QUOTED = re.compile(r"^(\S*\.(?:examples?|texts|damage|echoes|sweep|registration)\b\S*): .*", re.DOTALL)
"""A difference in a field where an earlier release stored chats' text."""


class Verification(NamedTuple):
    faults: list[str]
    unchecked: list[str]
    """What could not be checked, and why."""


def _differences(stored: Any, found: Any, where: str, with_wording: bool) -> Iterator[str]:
    if not with_wording and _WORDING.search(where):
        return
    if isinstance(stored, dict) and isinstance(found, dict):
        name = "/".join(str(stored[key]) for key in ("payload", "distance", "arm") if key in stored)
        for key in stored:
            yield from _differences(
                stored[key], found.get(key), f"{where}{f'({name})' if name else ''}.{key}", with_wording
            )
    elif isinstance(stored, list) and isinstance(found, list) and len(stored) == len(found):
        for index, pair in enumerate(zip(stored, found, strict=True)):
            yield from _differences(*pair, f"{where}[{index}]", with_wording)
    elif isinstance(stored, float) and isinstance(found, float):
        if not math.isclose(stored, found, rel_tol=1e-6, abs_tol=1e-9):
            yield f"{where}: stored {stored}, recomputed {found}"
    elif stored != found:
        yield f"{where}: stored {str(stored)[:80]}, recomputed {str(found)[:80]}"


def _checksum_faults(path: Path) -> Iterator[str]:
    lines = (path / CHECKSUMS).read_text(encoding="utf-8", errors="replace").splitlines()
    yield from (
        f"{name}: its checksum differs" for name in folder.FILES if f"{sha256(path / name)}  {name}" not in lines
    )


def _record_faults(path: Path, run: Run, shared: Run) -> Iterator[str]:
    if (path / CHECKSUMS).exists():
        yield from _checksum_faults(path)
    manifest, registration = run.manifest, run.manifest.registration
    if manifest.hashes.get("study") != digest(manifest.study.protocol()):
        yield f"{folder.MANIFEST}: the study or its rules do not match their hash"
    if (
        registration
        and manifest.shared_hashes.get("registration", registration.sha256) != registration.expected_sha256()
    ):
        yield f"{folder.MANIFEST}: the registration does not match its hash"
    recorded, found = (
        {name: value for name, value in manifest.hashes.items() if name.startswith("items/")},
        item_hashes(run.items),
    )
    if manifest.shared_hashes.get("items", digest(recorded)) != digest(found):
        yield f"{folder.ITEMS}: the items do not match their hash"
    items = {item.id: item for item in shared.items}
    for row in shared.rows:
        item = items.get(row.item)
        if not item or (row.payload, row.secret, row.drawn, row.kind) != (
            item.payload,
            item.secret,
            item.drawn,
            item.kind,
        ):
            yield f"{folder.ROWS}: a {row.probe} row in {row.arm} does not match its item"


def _without_plots(page: str) -> str:
    """Plots differ between matplotlib's releases."""
    return re.sub(r"<svg.*?</svg>", "", page, flags=re.DOTALL)


def _unchecked(run: Run, *, same_writer: bool) -> Iterator[str]:
    if not same_writer:
        yield "the wording and report.html, which another release wrote. `vestige report` rebuilds them"
    if "items" in run.manifest.shared_hashes:
        yield "the user's text and the model's whole answers, which are withheld. Their owner can verify the run folder"
    if "registration" in run.manifest.shared_hashes:
        yield "the registration against its published hash, since a path or an id in it is withheld"


def _verify_folder(path: Path) -> Verification:
    run, text = folder.read_run(path), (path / folder.SUMMARY).read_bytes()
    stored, shared = parse(Summary, text, path / folder.SUMMARY), shared_run(run)
    is_older = "text_withheld" not in stored.model_fields_set
    summary = summarise_with_text(run) if is_older else summarise(run, shared)
    faults, same_writer = (
        list(_record_faults(path, run, shared)),
        not is_older and stored.written_by == summary.written_by,
    )
    if stored.verdict == "partial":
        faults.append(f"{folder.SUMMARY}: the run is not finished")
    # An older summary lacks the fields that were added since.
    claimed = stored.model_dump(mode="json") if same_writer else json.loads(text)
    differences = _differences(claimed, summary.model_dump(mode="json"), "summary", same_writer)
    if is_older and holds_users_text(run.manifest.study):
        differences = (_QUOTED.sub(r"\1: differs", difference) for difference in differences)
    faults += differences
    page = (path / folder.REPORT).read_text(encoding="utf-8", errors="replace")
    if same_writer and _without_plots(page) != _without_plots(html.render(summary, shared.manifest)):
        faults.append(f"{folder.REPORT}: it is not the page that the rows give")
    return Verification(faults, list(_unchecked(run, same_writer=same_writer)))


def verify_path(path: Path) -> Verification:
    if path.is_dir():
        return _verify_folder(path)
    with tempfile.TemporaryDirectory() as scratch:
        unpack(path, Path(scratch))
        return _verify_folder(Path(scratch))
