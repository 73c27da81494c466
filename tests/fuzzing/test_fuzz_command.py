"""`vestige fuzz` as a user runs it."""

import json
import os
import random
import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
import torch
from commands import ROOT, vestige
from fuzz_runs import searched, small_hybrid
from managers.right import Plain

from vestige import VestigeError, fuzz
from vestige.fuzzing.manager.drawing import draw
from vestige.fuzzing.manager.ledger import Ledger, Rules
from vestige.fuzzing.manager.steps import ARGUMENTS

EXAMPLE = (ROOT / "examples/cache_manager.py").read_text()
BROKEN = "".join(line for line in EXAMPLE.splitlines(True) if "DELETE THIS LINE" not in line)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.saved(small_hybrid(), tmp_path_factory.mktemp("model"))


def run(source, model, *arguments):
    Path("manager.py").write_text(source)
    return vestige("fuzz", "manager.py:Manager", "--model", model, *arguments)


@pytest.mark.slow
def test_the_example_breaks_without_its_marked_line(model):
    failed = run(BROKEN, model, "--scripts", 40, "--out", "run", "--markdown", "run.md")
    assert failed.status == 3 and "m.restore(" in failed.out and "m.restore(" in Path("run.md").read_text()
    assert "from step" in Path("run/report.html").read_text()
    assert run(BROKEN, model, "--replay", "run/fault-1.json").status == 3
    assert run(EXAMPLE, model, "--replay", "run/fault-1.json").status == 0


def test_a_pass_says_what_ran_and_what_the_class_lacks(model):
    passed = run(EXAMPLE + "\nprint('noise')", model, "--scripts", 3, "--json")
    summary = json.loads(passed.out)
    assert passed.status == 0 and summary["coverage"]["ran"]["append"]
    assert list(summary["about"]["lacking"]) == ["batch"]


def test_an_exception_is_a_fault_with_its_script(model):
    failed = run(EXAMPLE.replace("source = self", "source = 1 / 0 + self"), model, "--scripts", 2)
    assert failed.status == 3 and "`fork` raised ZeroDivisionError: division by zero (manager.py, line" in failed.out
    assert "m.fork(0, 1, 1)  # Raises." in failed.out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("def append", "def feed", "has no method append"),
        ("class Manager", "class Managre", "Did you mean 'Managre'"),
        ("output.logits[0, -1]", "output.logits[0, -1, :5]", "of shape [128] or [1, 128], and returned shape [5]"),
        ("return output.logits[0, -1]", "pass", "returned NoneType"),
        ("self.model = model", "self.model = model; del Manager.forget", "cannot be made twice"),
        ("(self, model)", "(self)", "cannot be made: "),
        ("fork(self, seq, new, length)", "fork(self, seq, new)", "fork must take (self, seq, new, length)"),
        ("import copy", "import copy copy", "SyntaxError"),
    ],
)
def test_a_class_that_breaks_the_contract_is_bad_input(model, old, new, words):
    refused = run(EXAMPLE.replace(old, new), model)
    assert refused.status == 2 and words in refused.err


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([{"op": "apend"}], "Did you mean 'append'"),
        ([{"op": "append", "args": {"tokens": [[0, 10**12]]}}], "step 1: tokens"),
        ([{"op": "append", "args": {"tokens": [[0, 3]]}}, {"op": "close", "seq": 1}], "step 2 cannot be played"),
        ([], "no steps"),
    ],
)
def test_a_damaged_script_is_bad_input(steps, words):
    Path("script.json").write_text(json.dumps({"dialect": "manager", "steps": steps}))
    with pytest.raises(VestigeError, match=words):
        fuzz(Plain, model=small_hybrid(), replay="script.json")


def test_a_manager_that_refuses_everything_is_undecided(model):
    refusing = "\nManager.close = Manager.forget = Manager.erase = Manager.fork = Manager.truncate = lambda *_: False"
    assert run(f"{EXAMPLE}{refusing}\ndel Manager.save", model, "--scripts", 3).status == 4


def test_logits_that_differ_in_a_plain_repeat_are_undecided():
    class Noisy(Plain):
        def append(self, seq, tokens):
            return super().append(seq, tokens) + 1e-5 * torch.randn(128)

    found = searched(Noisy, 2)
    assert not found.groups and "plain repeat" in found.coverage.undecided[0]


@pytest.mark.parametrize("lacking", [(), *((op,) for op in list(ARGUMENTS)[1:]), list(ARGUMENTS)[1:]])
def test_scripts_fit_any_manager_and_any_limit(lacking):
    for number in range(48):
        rules = Rules(frozenset(ARGUMENTS).difference(lacking), bool(number % 5), (16, 100, 1100)[number // 2 % 3])
        ledger = Ledger.of(rules, draw(random.Random(number), number, rules).steps)
        assert ledger.steps and {step.op for step in ledger.steps} <= rules.operations
        assert all(held.next_position <= rules.max_context for state in ledger.history for held in state.values())


@pytest.mark.exhaustive
def test_two_workers_find_what_one_process_does(model):
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not (find_spec("ray") and shutil.which("unshare") and subprocess.run([*isolated, "true"]).returncode == 0):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Ray, and unshare and ip to isolate it")
    options = ["--scripts", "10", "--json"]
    alone = json.loads(run(EXAMPLE.replace("source = self", "source = 1 / 0 + self"), model, *options).out)
    command = [sys.executable, "-m", "vestige", "fuzz", "manager.py:Manager", "--model", model, "--workers", "2"]
    done = subprocess.run([*isolated, *command, *options], capture_output=True, text=True, timeout=400)
    assert done.returncode == 3, done.stderr
    shared = json.loads(done.stdout)
    assert (shared["coverage"], shared["faults"]) == (alone["coverage"], alone["faults"])


@pytest.mark.engines
def test_context_passes_on_mlx():
    pytest.importorskip("mlx_lm")
    assert vestige("fuzz", "context", "--backend", "mlx", "--scripts", 4, "--max-context", 32).status == 0


def test_a_partial_of_the_class_serves_and_an_instance_does_not():
    assert fuzz(partial(Plain), model=small_hybrid(), scripts=1).passed
    with pytest.raises(VestigeError, match="each play makes a new one"):
        fuzz(Plain(small_hybrid()))
