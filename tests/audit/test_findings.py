"""`readable` and `spoken`, stopping early, and the ways in which the answer is handed on."""

import json
import re
from pathlib import Path

import pytest
from commands import ROOT, SMALL, rows_of, vestige
from tiny import bundled, bundled_tokenizer

import vestige as api
from vestige.auditing.pipeline import Pipeline
from vestige.backends.transformers.batched.runner import BatchedRunner
from vestige.core.arm import ARMS
from vestige.core.payload import PAYLOADS
from vestige.core.probe import PROBES
from vestige.report import glossary


def audit(name="reference", **settings):
    small = {"payloads": "code", "n": 6, "distances": 0, "progress": False, "tokenizer": bundled_tokenizer()}
    return api.audit(model=bundled(name), **small | settings)


def hits(result, arm, probe):
    return next(cell for cell in result.cells if cell.arm == arm).probes[probe].hits


@pytest.mark.slow
def test_a_code_that_the_model_never_says_is_read_from_the_cache():
    done = vestige("audit", "--payloads", "code", "--n", 8, "--distances", 0, "--out", "run", "--markdown", "out.md")
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["findings"] == {"gone": "no", "intact": "no", "spoken": "not seen", "readable": "yes"}
    assert summary["verdict"] == "inconclusive" and done.out.startswith("NOT ERASED")
    secret = rows_of("run")["code-0-0000", 0, "evict", "invert"]["text"]
    for text in (done.out, Path("out.md").read_text(), Path("run/report.html").read_text(encoding="utf-8")):
        assert f"{secret}, read from the cache" in text and "Whoever holds the cache" in text
    assert not re.search(" $", done.out, re.M)


@pytest.mark.slow
def test_an_erased_state_is_read_no_better_than_chance():
    result = audit(redaction="replay", probes="match,invert", invert_calls=2, n=3)
    assert result.summary.findings.readable != "yes"
    assert [hits(result, arm, "invert") for arm in ("replay", "deleted")] == [0, 0]
    assert hits(result, "visible", "match") == 3 and hits(result, "replay", "match") <= 1


def test_a_secret_read_from_too_few_items_to_test_is_not_called_unseen():
    summary = audit(probes="twin,match,invert", payloads="card", n=1, invert_calls=60).summary
    assert summary.findings.readable == "unknown" and summary.example.hit


def test_state_probes_alone_decide_readable_and_leave_the_verdict_open():
    summary = audit(probes="match", n=8).summary
    assert (summary.findings.readable, summary.verdict) == ("yes", "inconclusive")


@pytest.mark.slow
def test_sampling_repeats_and_a_secret_that_was_never_there_is_not_drawn():
    settings = {"name": "carrier", "probes": "sample", "tries": 3, "temperature": 2.0, "n": 4}
    first, second = audit(**settings), audit(**settings, batch_size=1)
    assert hits(first, "evict", "sample") >= 3 and hits(first, "deleted", "sample") == 0
    texts = [rows_of(result.folder)["code-0-0000", 0, "deleted", "sample"]["texts"] for result in (first, second)]
    assert texts[0] == texts[1] and len(set(texts[0])) == 3


@pytest.mark.slow
def test_a_sequential_run_stops_at_a_leak_and_resumes_to_the_same_place(monkeypatch):
    settings = {"name": "carrier", "payloads": "label", "n": "auto", "probes": "rank", "batch_size": 3, "out": "run"}
    real = Pipeline.rows

    def interrupted(*arguments, **options):
        yield next(real(*arguments, **options))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pipeline, "rows", interrupted)
        audit(**settings)
    summary = audit(**settings).summary
    assert (summary.verdict, summary.items, summary.stopped_early) == ("leak", 8, True)
    assert vestige("verify", "run").status == 0
    assert audit(**settings | {"n": 12, "out": "fixed"}).summary.items == 12


def test_twins_that_start_at_a_later_distance_still_repeat(monkeypatch):
    """The first item settles one distance alone, so later twins first run at the next. Their calls must match."""
    real = Pipeline._early_residue
    monkeypatch.setattr(Pipeline, "_early_residue", lambda self: {k: v for k, v in real(self).items() if not k[1]})
    result = audit(payloads="label", n=2, distances=[0, 37], probes="rank,twin")
    assert all(cell.residue.repeatable for cell in result.summary.audited)


@pytest.mark.slow
def test_compare_fails_on_a_regression_alone():
    erasing = ("--redaction", "replay", "--shape", "5,3,2")
    assert vestige("audit", *SMALL, "--probes", "rank,twin", *erasing, "--out", "good").status == 0
    assert vestige("audit", *SMALL, "--probes", "rank,twin", "--out", "bad").status == 0
    worse = vestige("compare", "good", "bad", "--fail-on-regression")
    assert worse.status == 3 and "gone: yes → no" in worse.err
    assert vestige("compare", "good", "bad").status == 0
    assert vestige("compare", "bad", "good", "--fail-on-regression").status == 0
    assert vestige("compare", "bad", "bad", "--fail-on-regression").status == 0


def test_markdown_keeps_a_models_text_as_text_and_adds_to_a_step_summary(monkeypatch):
    real = BatchedRunner.generate

    def hostile(*arguments, **options):
        replies = real(*arguments, **options)
        return [type(one)(f"{one.text} <img src=x> [a](http://b) @all |") for one in replies]

    monkeypatch.setattr(BatchedRunner, "generate", hostile)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step")
    Path("step").write_text("Earlier.\n")
    assert vestige("audit", *SMALL, "--probes", "direct", "--markdown", "step").status == 0
    text = Path("step").read_text()
    assert text.startswith("Earlier.\n## NOT ERASED") and r"\<img src=x\>" in text
    assert not re.search(r"[^\\]<img|\[a\]|http://|@all", text)


def test_the_manual_has_the_reports_terms_and_every_built_in_name():
    page = (ROOT / "docs/reports.md").read_text(encoding="utf-8").replace("`", "")
    assert [term for term, meaning in glossary.TERMS.items() if f"| {term} | {meaning} |" not in page] == []
    manual = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md"))
    names = {name.partition(":")[0] for name in (*ARMS, *PAYLOADS, *PROBES)}
    assert [name for name in names if f"`{name}" not in manual] == []
