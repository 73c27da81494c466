"""Each scenario catches its planted fault and passes without it, and a failed request is never a miss."""

import json
import math
from itertools import count, cycle
from pathlib import Path

import pytest
from toy_server import Toy

import vestige
from vestige.backends.http import client
from vestige.errors import VestigeError
from vestige.store.folder import read_run

ITEM = {
    "prefix": "Notes: the meeting is in room 12.",
    "span": " The PIN is {secret}. The cleaner moved the chairs, and the porter counted the boxes.",
    "distractor": " That is all.",
    "question": "\nWhat is the PIN?",
    "candidates": [f"{digit}0417" for digit in range(1, 9)],
    "retained": [{"question": "\nWhich room is it?", "answer": "12"}],
}
ENOUGH_TO_BOUND = 30
KEY = "sk-test-0123456789"


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setattr(client, "RETRY_DELAYS", (0, 0))
    started = []
    yield lambda *args, **options: started.append(Toy(*args, **options)) or started[-1]
    for server in started:
        server.shutdown()
        server.server_close()


def audit(server, /, n=8, item=ITEM, **settings):
    Path("items.jsonl").write_text("".join(json.dumps(item | {"id": f"t{at}"}) + "\n" for at in range(n)))
    settings = {"server": server.url, "tokenizer": "carrier", "items": "items.jsonl", "out": "run"} | settings
    settings.setdefault("opening", 64)
    return vestige.audit(progress=False, **settings)


def answers(result):
    found = result.summary.server
    return result.verdict, found.depends.answer, found.recovered.answer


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


@pytest.mark.parametrize(
    ("owner", "scenario"),
    [
        ("sglang", "edit"),
        ("vllm", "next-request"),
        ("vllm", "neighbour"),
        ("llamacpp", "shift"),
        ("vllm", "flush"),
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


def test_nothing_is_bounded_without_the_rank_probe(toy):
    summary = audit(toy(block=1), ENOUGH_TO_BOUND, probes="direct").summary
    assert summary.verdict == "inconclusive"
    assert "the rank probe, which did not run" in summary.model_dump_json()


def test_a_copy_from_before_the_shift_is_still_cached(toy):
    result = audit(toy("llamacpp", "keeps-unshifted", block=1), 2, scenario="shift", probes="direct")
    assert result.summary.server.cached.answer == "yes"


@pytest.mark.parametrize(("scenario", "n"), [("edit", ENOUGH_TO_BOUND), ("next-request", 2)])
def test_replicas_that_take_turns_are_pointed_out(toy, scenario, n):
    front, replicas = toy(), cycle([toy(fault=scenario, block=1) for _ in range(2 if scenario == "edit" else 3)])
    front.complete = lambda path, body: next(replicas).complete(path, body)
    summary = audit(front, n, scenario=scenario, probes="direct,rank").summary
    assert summary.verdict != "bounded"
    assert "replica" in " ".join(summary.advice)


def test_a_candidate_may_be_the_start_of_another(toy):
    audit(toy(), 1, ITEM | {"candidates": ["3", "3.5"]}, probes="rank,twin")
    rows = [row for row in read_run(Path("run")).rows if row.arm == "edit"]
    assert [sum(map(math.exp, row.logprobs)) for row in rows if row.probe == "rank"] == [pytest.approx(1)]
    assert any(row.twins for row in rows)


def test_a_flush_that_leaves_the_entry_is_not_bounded(toy):
    result = audit(toy("sglang", "flush"), ENOUGH_TO_BOUND, scenario="flush")
    assert (result.verdict, result.summary.server.cached.answer) == ("inconclusive", "yes")


def test_dependence_is_told_from_recovery_and_from_noise(toy):
    assert answers(audit(toy(fault="residue"), 10))[1:] == ("yes", "not seen")
    # Noise passes for dependence in at most 1 run in 100.
    noisy = (answers(audit(toy(fault="noise"), out=out))[1] for out in ("noisy", "again"))
    assert any(answer != "yes" for answer in noisy)


@pytest.mark.parametrize(
    ("options", "scenario", "n", "why"),
    [
        ({"fault": "edit", "block": 1600}, "edit", ENOUGH_TO_BOUND, "shorter than a cache block"),
        ({"fault": "silent"}, "edit", 4, "does not report cached tokens"),
        ({"fault": "serial"}, "neighbour", 4, "one request at a time"),
        ({"owner": "someone"}, "next-request", 4, "through a chat endpoint"),
    ],
)
def test_a_path_that_was_not_taken_bounds_nothing(toy, options, scenario, n, why):
    result = audit(toy(**options), n, scenario=scenario)
    assert answers(result) == ("inconclusive", "unknown", "unknown")
    assert why in " ".join(result.summary.advice)


def test_a_chat_endpoint_is_probed_by_generation_alone(toy):
    server = toy("someone", "edit")
    result = audit(server, request_fields=['user="app"'])
    assert answers(result) == ("leak", "unknown", "yes")
    assert {(path, body["user"]) for path, body, _ in server.requests[1:]} == {("/v1/chat/completions", "app")}


def test_no_prompt_is_sent_twice_even_across_runs_and_retries(toy):
    server, calls = toy("someone"), count()
    server.intercept = lambda path, body: (503, "busy") if next(calls) == 4 else None
    for out in ("first", "second"):
        audit(server, 2, out=out)
    prompts = [json.dumps(body["messages"]) for _, body, _ in server.requests if body]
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
    with pytest.raises(VestigeError, match=cause):
        audit(server, 2)
    assert {row.item for row in read_run(Path("run")).rows} == {"t0"}
    server.intercept = lambda path, body: None
    assert audit(server, 2).summary.cell("custom", 0, "edit").exact == 2
    with pytest.raises(VestigeError, match="holds a finished run"):
        audit(server, 2)
    assert {key for _, _, key in server.requests} == {f"Bearer {KEY}"}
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
        ({"scenario": "shift"}, "needs llama-server"),
        ({"distances": 5000}, "context holds 4,096"),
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
