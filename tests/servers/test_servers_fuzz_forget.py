"""The fuzzer forgets chats wherever a server offers that, and finds each way of doing it wrong in a mock."""

import subprocess
import sys

import pytest
from mock_server import serving

import vestige


def fuzz(server, **options):
    options = {"tokenizer": "carrier", "dedicated": True, "out": "run", "scripts": 1, "max_context": 600} | options
    return vestige.fuzz(server=server.url, progress=False, **options)


def run_program(server):
    return subprocess.run([sys.executable, "-I", "run/fault-1.py", server.url], capture_output=True, text=True)


def test_a_server_that_forgets_passes_and_its_memory_is_compared():
    with serving(forgets=True) as server:
        result = fuzz(server, scripts=2)
    assert result.passed, result.unmet
    assert {"gone at rest", "reuse after forget", "hits kept after forget"} <= result.summary.coverage.checks.keys()


@pytest.mark.parametrize(
    ("fault", "check", "dedicated"),
    [
        ("forget keeps bytes", "gone at rest", True),
        ("forget keeps hits", "reuse after forget", False),
        ("forget skips running", "reuse after forget", False),
        ("forget evicts all", "hits kept after forget", False),
        ("forget zeroes shared", "warm against cold", False),
    ],
)
def test_a_wrong_forget_is_found_and_its_program_fails_only_there(fault, check, dedicated):
    with serving(fault=fault, forgets=True) as faulty, serving(forgets=True) as sound:
        (group,) = fuzz(faulty, dedicated=dedicated).summary.faults
        assert group.fault.check == check and "forget" in {step.op for step in group.fault.script.steps}
        assert "AssertionError" in run_program(faulty).stderr and run_program(sound).returncode == 0


def test_bytes_that_differ_in_a_plain_repeat_decide_nothing():
    with serving(fault="unrepeatable", forgets=True) as server:
        result = fuzz(server)
    assert result.summary.verdict == "undecided" and "plain repeat" in result.unmet


def test_what_the_server_lacks_is_named():
    with serving() as plain, serving(forgets=True) as shared:
        assert "vestige_forget" in fuzz(plain).summary.about.lacking["forget"]
        assert fuzz(shared, dedicated=False, out="other").summary.about.lacking["gone at rest"] == "needs --dedicated"
