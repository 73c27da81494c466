"""Saved slots, draft tables, and every scenario in one run."""

import json
from pathlib import Path

import pytest
from commands import vestige as command
from mock_server import serving
from toy_audits import ENOUGH_TO_BOUND, advice, audit, exercised, write_items

from vestige.errors import VestigeError
from vestige.report.verify import verify_path


@pytest.fixture
def slots(tmp_path):
    (folder := tmp_path / "slots").mkdir()
    (folder / "vestige-mine.bin").write_text("a user's own")
    yield folder
    assert [path.name for path in folder.iterdir()] == ["vestige-mine.bin"]


@pytest.mark.parametrize(
    ("scenario", "fault", "gone", "why"),
    [
        ("edit", None, "yes", "slots-same"),
        ("edit", "keeps-old-chats", "unknown", "slots-same"),
        ("edit", "cut-back", "no", "cut-back-differs"),
        ("edit", "unread", "no", "slots-differ"),
        ("edit", "saves-nothing", "unknown", "slots-blind"),
        ("flush", "flush", "unknown", "slots-same"),
        ("restore", None, "yes", "slots-same"),
        ("restore", "restore", "no", "slots-differ"),
    ],
)
def test_saved_slots_decide_whether_the_span_is_gone(toy, slots, scenario, fault, gone, why):
    server = toy("llamacpp", fault, block=1, slot_dir=slots)
    result = audit(server, 2, scenario=scenario, slot_dir=slots, probes="direct,twin")
    summary = result.summary
    assert (summary.findings.gone, summary.server.slots.code) == (gone, why)
    assert summary.meets("erased", retained=False) == (gone == "yes") and summary.verdict != "erased"
    page = (result.folder / "report.html").read_text()
    assert (
        gone == "no"
        or ("the span is still cached" if summary.server.cached.answer == "yes" else "other caches") in page
    )


def test_equal_slots_prove_nothing_where_nothing_was_reused(toy, slots):
    result = audit(toy("llamacpp", block=1600, slot_dir=slots), 2, slot_dir=slots, probes="direct,twin")
    assert (result.summary.findings.gone, result.summary.server.slots.code) == ("unknown", "slots-off-path")


def test_another_folder_than_the_servers_is_refused(toy, slots, tmp_path):
    with pytest.raises(VestigeError, match=r"saved vestige-\w+\.bin, and it is not in"):
        audit(toy("llamacpp", slot_dir=tmp_path), 1, slot_dir=slots)


def test_a_shared_draft_table_is_a_leak(toy):
    result = audit(toy("llamacpp", drafts="shared"), scenario="draft", probes="rank")
    assert result.verdict == "leak" and "--spec-type" in advice(result)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["restore", "draft"])
def test_a_sound_server_is_bounded(toy, slots, scenario):
    server = toy("llamacpp", block=1, drafts="own", slot_dir=slots)
    result = audit(server, ENOUGH_TO_BOUND, scenario=scenario, slot_dir=slots, probes="rank")
    assert (result.verdict, exercised(result)) == ("bounded", 1)


def test_all_runs_what_the_server_supports_and_prints_one_table(toy, slots):
    server = toy("llamacpp", "restore", block=1, slot_dir=slots)
    write_items(4)
    options = f"--tokenizer carrier --items items.jsonl --n 4 --probes direct,twin --slot-dir {slots} --out run"
    ran = command(*f"audit --server {server.url} --scenario all --dedicated --require bounded {options}".split())
    table = {line.split()[0]: line.split()[-1] for line in ran.out.splitlines() if "4/4" in line}
    assert ran.status == 3 and list(table) == ["edit", "next-request", "neighbour", "restore"]
    assert [name for name, verdict in table.items() if verdict == "yes"] == ["restore"]
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["verdict"], summary["findings"]["gone"], list(summary["skipped"])) == ("leak", "no", ["draft"])
    assert not any("erase" in path or "n_discard" in body for path, body, _ in server.requests)
    assert verify_path(Path("run")) == ([], [])
    assert command("compare", "run", "run", "--fail-on-regression").status == 0


@pytest.mark.parametrize(("fault", "intact"), [(None, "yes"), ("empty state", "no")])
@pytest.mark.parametrize("owner", ["vllm", "someone"])
def test_intact_comes_from_warm_against_cold(owner, fault, intact):
    with serving(owner, fault, noise=0.01) as server:
        summary = audit(server, 3, probes="direct", max_new_tokens=4).summary
    assert summary.findings.intact == intact
    assert (summary.headline == "THE CACHE CHANGES ANSWERS") == bool(fault)
    assert summary.model_copy(update={"verdict": "bounded", "retained_ok": True}).meets("bounded") != bool(fault)


def test_a_fault_that_spoils_cold_answers_too_is_never_intact():
    with serving("vllm", "survivor") as server:
        summary = audit(server, 3, probes="direct", max_new_tokens=4, scenario="next-request").summary
    assert summary.findings.intact != "yes"
