"""Runs survive kills, torn lines and full disks, and are never mixed."""

import errno
import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import SMALL, assert_same_rows, vestige

from vestige.store import folder

AUDIT = ("audit", *SMALL, "--batch-size", "1", "--probes", "rank,direct")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "run"
    assert vestige(*AUDIT, "--out", path).status == 0
    return path


def assert_finishes_as(whole):
    done = vestige(*AUDIT, "--out", "run", "--json")
    assert json.loads(done.out)["verdict"] == "leak"
    assert_same_rows(whole, "run")


@pytest.mark.slow
def test_kills_at_random_moments(whole):
    rng, rows = random.Random(0), Path("run/rows.jsonl")
    for ending in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        size = rows.stat().st_size if rows.exists() else 0
        process = subprocess.Popen([sys.executable, "-m", "vestige", *AUDIT, "--out", "run"], stderr=subprocess.PIPE)
        while process.poll() is None and not (rows.exists() and rows.stat().st_size > size):
            time.sleep(0.005)
        time.sleep(0.1 * rng.random())
        process.send_signal(ending)
        assert b"Traceback" not in process.communicate()[1]
        if not size:
            assert process.returncode == -signal.SIGKILL and not Path("run/summary.json").exists()
    assert_finishes_as(whole)


def test_a_torn_line_leaves_a_partial_run_with_no_verdict(whole):
    shutil.copytree(whole, "run")
    rows = Path("run/rows.jsonl").read_bytes()
    Path("run/rows.jsonl").write_bytes(rows[: -len(rows) // 5])
    summary = json.loads(vestige("report", "run", "--json").out)
    assert (summary["verdict"], summary["items_done"], {cell["verdict"] for cell in summary["cells"]}) == (
        "partial",
        6,
        {None},
    )
    assert vestige("bundle", "run").status == 2
    assert_finishes_as(whole)
    assert Path("run/rows.jsonl").read_bytes().startswith(rows[: len(rows) // 2])


@pytest.mark.slow
def test_a_full_disk(whole, monkeypatch):
    real, written = folder.append, []

    def fills_up(path, rows):
        written.append(real(path, rows))
        if len(written) == 3:
            (path / folder.ROWS).write_bytes((path / folder.ROWS).read_bytes()[:-50])
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(folder, "append", fills_up)
    done = vestige(*AUDIT, "--out", "run")
    assert done.status == 2 and "No space left on device" in done.err
    assert_finishes_as(whole)
    assert len(written) == 3 + 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [(("--seed", 1), "seed"), (("--model", "reference"), "model"), (("--redaction", "mask"), "redaction")],
)
def test_another_run_is_refused_and_left_alone(whole, change, cause):
    before = {name: (whole / name).read_bytes() for name in folder.FILES}
    done = vestige(*AUDIT, *change, "--out", whole)
    assert done.status == 2 and "holds another run" in done.err and cause in done.err
    assert before == {name: (whole / name).read_bytes() for name in folder.FILES}


def test_an_edited_redaction_a_busy_folder_and_a_strangers_folder_are_refused():
    command = (*AUDIT, "--n", 1, "--redaction", "own.py:redact", "--out")
    Path("own.py").write_text("def redact(request): pass\n")
    vestige(*command, "run")
    with folder.locked(Path("run")):
        assert "another vestige process" in vestige(*command, "run").err
    Path("own.py").write_text("def redact(request): request.drop_rows(request.span)\n")
    assert "differs in source/own.py:redact" in vestige(*command, "run").err
    assert "holds files but no run" in vestige(*command, ".").err


def test_a_finished_run_is_not_reused_by_default():
    for _ in range(2):
        vestige(*AUDIT, "--n", 1)
    assert len(list(Path("vestige-runs").iterdir())) == 2
