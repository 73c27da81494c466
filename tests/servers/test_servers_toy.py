"""Each scenario catches its planted fault and passes without it, and a failed request is never a miss."""

import json
import math
import re
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from toy_audits import ENOUGH_TO_BOUND, ITEM, advice, answers, audit, exercised

from vestige.errors import VestigeError
from vestige.servers import client
from vestige.store.folder import read_run

KEY = "sk-test-0123456789"


@pytest.mark.parametrize(
    ("owner", "scenario", "fault"),
    [
        ("vllm", "edit", "edit"),
        ("sglang", "next-request", "next-request"),
        ("vllm", "next-request", "one-token"),
        ("vllm", "neighbour", "neighbour"),
        ("llamacpp", "shift", "shift"),
    ],
)
def test_a_planted_fault_is_a_leak(toy, owner, scenario, fault):
    result = audit(toy(owner, fault, block=1), scenario=scenario)
    assert answers(result) == ("leak", "yes", "yes")
    assert result.summary.cell("custom", 0, scenario).exact == 8
    said = result.summary.sentence + "".join(result.summary.advice)
    assert "Context" not in said and "state" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "scenario"),
    [
        ("sglang", "edit"),
        ("vllm", "next-request"),
        ("vllm", "neighbour"),
        ("llamacpp", "shift"),
        ("vllm", "flush"),
        ("someone", "edit"),
    ],
)
def test_a_sound_server_is_bounded_and_never_erased(toy, owner, scenario):
    result = audit(toy(owner, block=1), ENOUGH_TO_BOUND, scenario=scenario, require="bounded")
    assert answers(result) == ("bounded", "not seen", "not seen")
    assert result.passed and not result.summary.meets("erased")
    if scenario in ("edit", "flush", "shift"):
        assert result.summary.server.cached.answer == ("yes" if scenario == "edit" else "not seen")
    assert "replica" not in " ".join(result.summary.advice)


@pytest.mark.parametrize(("fields", "noted"), [({}, True), ({"n_cache_reuse": 16}, False)])
def test_the_servers_own_cache_reuse_is_noted_unless_the_request_sets_it(toy, fields, noted):
    summary = audit(toy("llamacpp"), 1, probes="direct", distances=32, request_fields=fields).summary
    assert ("larger --cache-reuse" in " ".join(summary.notes)) == noted


@pytest.mark.slow
def test_nothing_is_bounded_without_the_rank_probe(toy):
    summary = audit(toy(block=1), ENOUGH_TO_BOUND, probes="direct").summary
    assert summary.verdict == "inconclusive"
    assert "the rank probe, which did not run" in summary.model_dump_json()


def test_a_copy_from_before_the_shift_is_still_cached(toy):
    result = audit(toy("llamacpp", "keeps-unshifted", block=1), 2, scenario="shift", probes="direct")
    assert result.summary.server.cached.answer == "yes"


def test_a_candidate_may_be_the_start_of_another(toy):
    audit(toy(), 1, ITEM | {"candidates": ["3", "3.5"]}, probes="rank,twin")
    rows = [row for row in read_run(Path("run")).rows if row.arm == "edit"]
    assert [sum(map(math.exp, row.logprobs)) for row in rows if row.probe == "rank"] == [pytest.approx(1)]
    assert any(row.twins for row in rows)


@pytest.mark.slow
def test_a_flush_that_leaves_the_entry_is_not_bounded(toy):
    result = audit(toy("sglang", "flush"), ENOUGH_TO_BOUND, scenario="flush")
    assert (result.verdict, result.summary.server.cached.answer) == ("inconclusive", "yes")


def test_without_dedicated_the_server_chooses_the_slot(toy):
    for dedicated in (False, True):
        audit(server := toy("llamacpp"), 1, scenario="all", dedicated=dedicated, out=f"run-{dedicated}")
        assert any("id_slot" in body for _, body, _ in server.requests) == dedicated


def test_dependence_is_told_from_recovery_and_from_noise(toy):
    assert answers(audit(toy(fault="residue"), 10))[1:] == ("yes", "not seen")
    # Noise passes for dependence in at most 1 run in 100.
    noisy = (answers(audit(toy(fault="noise"), out=out))[1] for out in ("noisy", "again"))
    assert any(answer != "yes" for answer in noisy)


@pytest.mark.parametrize(
    ("options", "scenario", "why"),
    [
        ({"owner": "llamacpp", "fault": "edit", "block": 1600}, "edit", "--no-cache-prompt"),
        ({"owner": "llamacpp", "block": 1600}, "next-request", "No prompt was seen to be reused"),
        ({"fault": "serial"}, "neighbour", "one request at a time"),
    ],
)
def test_a_path_that_was_not_taken_bounds_nothing(toy, options, scenario, why):
    result = audit(toy(**options), 4, scenario=scenario)
    assert answers(result) == ("inconclusive", "unknown", "unknown")
    assert why in advice(result) and "vLLM" not in advice(result)


@pytest.mark.parametrize(("header", "least"), [("7", 7), ("soon", 0), ("Wed, 21 Oct 2015 07:28:00 GMT", 0)])
def test_retry_after_is_honoured(toy, monkeypatch, header, least):
    server, calls, pauses = toy(), count(), []
    monkeypatch.setattr(client, "time", SimpleNamespace(**vars(time) | {"sleep": pauses.append}))
    server.intercept = lambda path, body: (429, "", ("Retry-After", header)) if next(calls) % 3 == 2 else None
    assert exercised(audit(server, 1, probes="direct")) == 1
    assert set(pauses) == {least}


def test_a_long_retry_after_stops_the_run(toy):
    server = toy()
    server.intercept = lambda path, body: (429, "", ("Retry-After", "86400"))
    with pytest.raises(VestigeError, match="a pause of 86,400 seconds"):
        audit(server, 1)


def test_sglang_is_asked_again_to_flush_while_it_is_busy(toy):
    server, calls = toy("sglang"), count()
    server.intercept = lambda path, body: (400, "busy") if path == "/flush_cache" and next(calls) % 2 == 0 else None
    assert exercised(audit(server, 1, scenario="flush", probes="direct")) == 1


def test_no_prompt_is_sent_twice_even_across_runs_and_retries(toy):
    server, calls = toy("someone"), count()
    server.intercept = lambda path, body: (503, "busy") if next(calls) == 40 else None
    for out in ("first", "second"):
        audit(server, 2, out=out)
    sent = (body for _, body, _ in server.requests if "hello" not in str(body) and body)
    # A comparison with a cold answer sends a prompt again, under a salt of its own.
    prompts = [json.dumps([body["messages"], body.get("cache_salt")]) for body in sent]
    assert len(set(prompts)) == len(prompts) > 40


def completion(tokens=None, **choice):
    choices = [{"text": "", "finish_reason": "stop"} | choice]
    return lambda body: (200, {"choices": choices, "usage": {"prompt_tokens": tokens or len(body["prompt"])}})


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (lambda body: (429, "slow down"), "429: slow down .tried 3 times"),
        (lambda body: (500, f"bad key {KEY}"), r"500: bad key \[key\]"),
        (lambda body: (None, None), "no answer from"),
        (lambda body: (307, ""), "redirect"),
        (lambda body: (200, "<html>"), "cannot be used"),
        (completion(finish_reason="abort"), "finish_reason"),
        (completion(tokens=3), "read 3 tokens"),
        (completion(), "did not score"),
    ],
)
def test_a_failure_stops_the_run_and_it_resumes(toy, monkeypatch, failure, cause):
    monkeypatch.setenv("VESTIGE_API_KEY", KEY)
    server, rows = toy(fault="edit"), Path("run/rows.jsonl")
    monkeypatch.setenv("HTTP_PROXY", (proxy := toy()).url)
    server.intercept = lambda path, body: failure(body) if rows.exists() and rows.stat().st_size else None
    with pytest.raises(VestigeError) as caught:
        audit(server, 2)
    kept = Path("run/error.txt")
    assert re.search(cause, kept.read_text() if kept.exists() else str(caught.value))
    assert {row.item for row in read_run(Path("run")).rows} == {"t0"}
    server.intercept = lambda path, body: None
    assert audit(server, 2).summary.cell("custom", 0, "edit").exact == 2
    with pytest.raises(VestigeError, match="holds a finished run"):
        audit(server, 2)
    assert {headers["Authorization"] for _, _, headers in server.requests} == {f"Bearer {KEY}"}
    assert not proxy.requests and "/elsewhere" not in {path for path, _, _ in server.requests}
    assert not any(KEY in path.read_text() for path in Path("run").iterdir())


@pytest.mark.parametrize("change", ["model", "cache"])
def test_a_run_does_not_resume_on_a_changed_server(toy, change):
    server = toy()
    audit(server, 1)
    Path("run/summary.json").unlink()
    before = Path("run/rows.jsonl").read_bytes()
    if change == "model":
        server.bias = 2
    else:
        server.fault = "edit"
    with pytest.raises(VestigeError, match=f"holds another run: .*its {change}"):
        audit(server, 1)
    assert Path("run/rows.jsonl").read_bytes() == before


def test_a_run_does_not_resume_on_a_server_that_reuses_more(toy):
    server = toy(block=1)
    audit(server, 1, probes="direct")
    Path("run/summary.json").unlink()
    read = server.read

    def read_less(tokens, body):
        known, reused = read(tokens, body)
        return known, min(reused + 16, len(tokens) - 1)

    server.read = read_less
    with pytest.raises(VestigeError, match="uses its cache differently"):
        audit(server, 1, probes="direct")


def test_another_tokenizer_is_refused(toy):
    server = toy()
    server.intercept = lambda path, body: (200, {"tokens": [1, 2]}) if path == "/tokenize" else None
    with pytest.raises(VestigeError, match="another tokenizer"):
        audit(server)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"server": "http://me:hunter2@127.0.0.1"}, "no user, password or query"),
        ({"server": "127.0.0.1"}, "such as http"),
        ({"server": None, "scenario": "flush"}, "needs a server"),
        ({"tokenizer": None}, "needs --tokenizer"),
        ({"redaction": "mask"}, "does not apply to a server"),
        ({"probes": "search"}, "does not apply to a server"),
        ({"model": "other"}, "unknown served model"),
        ({"scenario": "restore"}, "llama-server with --slot-dir"),
        ({"scenario": "draft"}, "drafts from n-grams"),
        ({"slot_dir": "."}, "--slot-dir needs llama-server"),
        ({"scenario": "shift"}, "needs llama-server"),
        ({"distances": 9000}, "context holds 8,192"),
        ({"request_fields": {"n_cache_reuse": 256}}, "a distance of 256 or more"),
        ({"scenario": "next-request", "probes": "rank"}, "one-token prompt"),
        ({"request_fields": ["user=app"]}, "not JSON"),
        ({"request_fields": {"api_key": "hunter2"}}, "would be stored"),
        ({"request_fields": {"echo": True}}, "must control"),
    ],
)
def test_bad_input_is_refused(toy, settings, cause):
    with pytest.raises(VestigeError, match=cause) as caught:
        audit(toy(), 1, **settings)
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__}"
    assert not Path("run").exists()
