"""The run folder of a fuzzing run: its summary, its page, and each fault as a script and as a program."""

import re
from pathlib import Path

from vestige.auditing.run import RUNS
from vestige.errors import VestigeError
from vestige.files import digest, write_atomically
from vestige.fuzzing import report
from vestige.fuzzing.options import Options
from vestige.fuzzing.records import FuzzSummary
from vestige.store import folder

SUMMARY = "fuzz.json"


def require_usable(options: Options) -> None:
    """Before a long run. An earlier fuzzing run in the folder is replaced."""
    if not (path := options.out):
        return
    folder.require_usable(path, SUMMARY, "fuzzing run")
    if options.replay and options.replay.resolve().parent == path.resolve():
        raise VestigeError(f"{path} holds the script to replay, which this run would replace: choose another folder")


def write(options: Options, summary: FuzzSummary) -> Path:
    name = re.sub(r"\W+", "-", summary.about.target.rpartition(":")[2], flags=re.ASCII).strip("-")[:40]
    identity = digest([options.model_dump(mode="json"), summary.about.target, summary.about.model])
    path = options.out or RUNS / f"fuzz-{name}-{identity[:8]}"
    files = {SUMMARY: summary.model_dump_json(indent=1), folder.REPORT: report.as_page(summary)}
    for number, group in enumerate(summary.faults, 1):
        files[report.script_file(number)] = group.fault.script.as_json()
        if group.fault.code:
            files[f"fault-{number}.py"] = f"{group.fault.code}\n"

    folder.make_private(path)
    with folder.locked(path):
        for earlier in [*path.glob("fault-[0-9].json"), *path.glob("fault-[0-9].py")]:
            earlier.unlink()
        for file, text in files.items():
            write_atomically(path / file, text, owner_only=True)
    return path
