"""Makes a bundle of what may be shared of a run."""

import tempfile
from pathlib import Path

from vestige.analysis.sharing import shared_run
from vestige.errors import VestigeError
from vestige.report import html
from vestige.report.publish import summarise
from vestige.report.verify import verify_path
from vestige.store import folder
from vestige.store.bundle import pack


def make_bundle(path: Path, target: Path) -> str:
    """Returns the zip's own SHA-256."""
    folder.read_manifest(path)
    with folder.locked(path):
        if not folder.is_finished(path):
            raise VestigeError(f"{path} is not finished: run its audit command again")
        run = folder.read_run(path)
        shared = shared_run(run)
        if shared == run:
            return pack(path, target)

        # The copy gets new hashes, which must not cover up an edit of the run.
        if faults := verify_path(path).faults:
            raise VestigeError(f"{path} does not verify, so it cannot be bundled: {faults[0]}")
        with tempfile.TemporaryDirectory() as name:
            copy, summary = Path(name), summarise(run, shared)
            folder.begin(copy, shared.manifest, shared.items, shared.rows)
            folder.write_results(copy, summary, html.render(summary, shared.manifest))
            if faults := verify_path(copy).faults:
                raise VestigeError(
                    f"without the model's answers, a bundle of {path} would not verify. "
                    f"A plug-in's probe may score more of an answer than the candidates in it: {faults[0]}"
                )
            return pack(copy, target)
