"""The loop, the shrinker and the reports, on a target with no model."""

import json

import pytest

import vestige
from vestige.fuzzing import report
from vestige.fuzzing.records import About, Fault
from vestige.fuzzing.script import Script, Step
from vestige.fuzzing.search import Search
from vestige.fuzzing.shrinking import with_smaller_number
from vestige.fuzzing.target import Outcome, Target


class Toy(Target):
    """Fails where a script has all the operations of a planted fault, each with a size of 5 or more."""

    dialect, basic_operations = "toy", frozenset("a")

    def __init__(self, *planted, is_flaky=False, compares=True):
        self.planted, self.is_flaky, self.compares = planted, is_flaky, compares

    def about(self):
        return About(target="toy", operations=list("abcde"), lacking={"f": "the toy lacks it"})

    def draw(self, rng, number):
        steps = [Step(op=rng.choice("abcde"), args={"size": rng.randrange(1, 40)}) for _ in range(8)]
        return Script(dialect=self.dialect, steps=steps)

    def check(self, script, like=None):
        outcome = Outcome()
        outcome.ran.update(step.op for step in script.steps)
        outcome.checks.update(["gone"] * self.compares)
        large = {step.op for step in script.steps if step.args["size"] >= 5}
        if any(set(ops) <= large for ops in self.planted) and not (like and self.is_flaky):
            outcome.fault = Fault(check="gone", cause="<b>planted</b>\x1b[2J", script=script)
        return outcome

    def smaller(self, script):
        return with_smaller_number(script, "size")


def fuzzed(target, **settings):
    return vestige.fuzz(target, progress=False, **{"scripts": 40} | settings)


def test_each_fault_is_shrunk_and_reported_apart():
    result = fuzzed(Toy("bc", "d"))
    shrunk = [sorted((step.op, step.args["size"]) for step in one.fault.script.steps) for one in result.summary.faults]
    assert sorted(shrunk) == [[("b", 5), ("c", 5)], [("d", 5)]]
    assert not result.passed and "planted" in result.unmet


def test_a_pass_says_what_it_covered():
    result = fuzzed(Toy())
    assert result.passed and result.unmet is None
    assert sum(json.loads((result.folder / "fuzz.json").read_text())["coverage"]["ran"].values()) == 40 * 8
    assert "f (the toy lacks it)" in report.as_markdown(result.summary)


def test_a_run_that_compared_nothing_does_not_pass():
    result = fuzzed(Toy(compares=False))
    assert (result.passed, result.summary.verdict) == (False, "undecided")


def test_a_failure_that_does_not_come_back_is_counted_and_not_reported():
    summary = fuzzed(Toy("d", is_flaky=True)).summary
    assert not summary.faults and summary.coverage.unconfirmed > 10


def test_the_seed_fixes_the_scripts():
    assert Search(Toy(), 1).script(7) == Search(Toy(), 1).script(7) != Search(Toy(), 2).script(7)


def test_a_saved_script_fails_until_the_fault_is_mended():
    script = fuzzed(Toy("bc")).folder / "fault-1.json"
    assert not fuzzed(Toy("bc"), replay=script).passed
    assert fuzzed(Toy(), replay=script).passed
    with pytest.raises(vestige.VestigeError, match="holds the script"):
        fuzzed(Toy(), replay=script, out=script.parent)


def test_a_later_run_replaces_an_earlier_one_and_nothing_else(tmp_path):
    fuzzed(Toy("d"), out="run")
    assert not list(fuzzed(Toy(), out="run").folder.glob("fault-*"))
    with pytest.raises(vestige.VestigeError, match="no fuzzing run"):
        fuzzed(Toy(), out=tmp_path)


def test_a_cause_stays_text():
    result = fuzzed(Toy("d"))
    for text in ((result.folder / "report.html").read_text(), report.as_markdown(result.summary)):
        assert "<b>planted" not in text and "\x1b" not in text
