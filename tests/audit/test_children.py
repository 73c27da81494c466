"""The command in child processes. Each test starts a process of its own, since the others run on one thread."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from commands import assert_same_rows, rows_of, vestige

from vestige.auditing.children import CAN_FORK

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CAN_FORK, reason="needs Linux on x86")]

AUDIT = ["audit", "--model", "carrier", "--payloads", "label", "--n", "6", "--distances", "0", "--batch-size", "2"]
WATCHED = """
import os, signal, time
from pathlib import Path
from types import SimpleNamespace
import psutil, torch, vestige
from vestige.auditing.pipeline import Pipeline
from vestige.cli import main

torch.set_num_threads(2)
memory = psutil.virtual_memory()
psutil.virtual_memory = lambda: SimpleNamespace(total=memory.total, available=2**34)
signal.signal(signal.SIGINT, signal.default_int_handler)
parent, rows = os.getpid(), Pipeline.rows

def watched(self, items, today=None):
    if items and os.getpid() != parent:
        Path(f"child-{{os.getpid()}}").touch()
        {in_child}
    return rows(self, items, today)

Pipeline.rows = watched
{start}
"""


def started(*options, in_child="pass", start="main()"):
    command = [sys.executable, "-c", WATCHED.format(in_child=in_child, start=start), *AUDIT, *options, "--out", "run"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, process_group=0)


def ended(process):
    """Its children hold the pipe too, so this waits for them."""
    try:
        errors = process.communicate(timeout=120)[1]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.returncode, errors


def children():
    return [int(path.name.removeprefix("child-")) for path in Path().glob("child-*")]


def assert_as_in_one_process(*options):
    assert vestige(*AUDIT, *options, "--out", "alone").status == 0
    assert_same_rows("alone", "run")
    alone, shared = (
        {key: {name: twin["identical"] for name, twin in row.get("twins", {}).items()} for key, row in rows.items()}
        for rows in map(rows_of, ("alone", "run"))
    )
    assert alone == shared and any(alone.values())


def test_children_give_the_rows_of_one_process():
    one_batch_halved = ("--arms", "replay", "--n", "25", "--batch-size", "25")
    assert ended(started(*one_batch_halved))[0] == 0
    assert len(children()) == 2
    assert_as_in_one_process(*one_batch_halved)


def test_a_batchs_rows_do_not_depend_on_what_its_child_measured_before():
    """Damage in one item spares later ones the comparison with a fresh prefill."""
    replay = ("--redaction", "replay", "--shape", "5,3,2")
    pretend = "found = list(rows(self, items, today)); self.checks.is_damaged = True; return found"
    assert ended(started(*replay, in_child=pretend))[0] == 0 and children()
    assert sum("fresh" in row for row in rows_of("run").values()) == 6


def test_nothing_is_erased_if_a_child_leaves_out_an_items_twins():
    """A child skips twins where its own first look saw them differ, and another child may hold that row."""
    lost = "row.probe == 'twin' and row.item.endswith('3')"
    skips = f"return [[row for row in some if not ({lost})] for some in rows(self, items, today)]"
    status, errors = ended(started("--redaction", "replay", "--shape", "5,3,2", in_child=skips))
    assert status == 3 and "The requirement is not met" in errors
    assert sum(arm == "replay" and probe == "twin" for _, _, arm, probe in rows_of("run")) == 5


def test_the_parent_measures_what_a_killed_child_left():
    dies = "if Path('run/rows.jsonl').stat().st_size: Path('killed').touch(); os.kill(os.getpid(), signal.SIGKILL)"
    status, errors = ended(started("--batch-size", "1", in_child=dies))
    assert status == 0 and "Traceback" not in errors and Path("killed").exists()
    assert_as_in_one_process("--batch-size", "1")


def test_the_command_goes_on_alone_if_only_one_child_can_start():
    limited = "from unittest.mock import Mock, DEFAULT; os.fork = Mock(wraps=os.fork, side_effect=[DEFAULT, OSError])"
    assert ended(started(start=f"{limited}; main()"))[0] == 0 and not children()
    assert rows_of("run")


def test_an_error_in_a_child_is_the_commands_error():
    status, errors = ended(started(in_child="raise vestige.VestigeError('planted')"))
    assert status == 2 and errors.endswith("error: planted\n")


@pytest.mark.parametrize(("send", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)])
def test_children_end_with_the_command_and_the_run_resumes(send, number):
    process = started(in_child="time.sleep(300)")
    while len(children()) < 2 and process.poll() is None:
        time.sleep(0.1)
    send(process.pid, number)
    assert "Traceback" not in ended(process)[1] and len(children()) == 2
    assert vestige(*AUDIT, "--out", "run").status == 0


@pytest.mark.parametrize(
    "option", ["--arms=own.py:redact", "--redaction=own.py:redact", "--scrubber=own.py:scrub", "--trust-remote-code"]
)
def test_a_users_code_stays_in_one_process(option):
    Path("own.py").write_text("def redact(request): request.drop_rows(request.span)\ndef scrub(messages): pass\n")
    assert ended(started(option))[0] == 0 and not children()


def test_a_plug_in_stays_in_one_process():
    Path("own.py").write_text("ARMS = []")
    Path("own-1.dist-info").mkdir()
    Path("own-1.dist-info/METADATA").write_text("Name: own\nVersion: 1\n")
    Path("own-1.dist-info/entry_points.txt").write_text("[vestige.arms]\nown = own:ARMS\n")
    assert ended(started())[0] == 0 and not children()


def test_the_library_starts_no_process():
    audit = "vestige.audit(model='carrier', payloads='label', n=6, distances=0, batch_size=2)"
    assert ended(started(start=audit))[0] == 0 and not children()
