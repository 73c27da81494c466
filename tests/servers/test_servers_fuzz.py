"""The fuzzer finds each kind of fault in a mock server, and raises no alarm on a sound, noisy one."""

import json
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from commands import vestige as command
from mock_server import serving

import vestige
from vestige.errors import VestigeError
from vestige.servers import client

NOISE = 0.03
OWNERS = ["vllm", "llamacpp", "sglang", "someone"]
FAULTS = {
    "empty state": ("vllm", None),
    "no rollback": ("sglang", None),
    "offload": ("vllm", "flood"),
    "stale checkpoint": ("llamacpp", "restore"),
    "padding": ("vllm", "together"),
    "survivor": ("llamacpp", None),
    "one token": ("sglang", None),
    "no salt": ("vllm", None),
    "no adapter": ("llamacpp", "adapter"),
    "drafts": ("vllm", "repeat"),
    "kept text": ("someone", None),
    "exact length": ("vllm", None),
    "exact chunk": ("sglang", None),
    "NaN spreads": ("vllm", "short"),
    "collapse": ("llamacpp", "short"),
    "abort": ("sglang", "drop"),
    "blend": ("vllm", "quote"),
}
"""With the protocol to plant it behind, and an operation that its script must have."""
FAINT = ("exact length", "blend", "drafts")
"""They move scores by 0.2 to 0.6 nats, which is at the edge of what `NOISE` lets through."""
IN_CI = ("no rollback", "offload", "padding", "survivor", "no salt", "no adapter", "NaN spreads", "abort")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "RETRY_DELAYS", (0, 0))


def fuzz(server, **options):
    options = {"tokenizer": "carrier", "dedicated": True, "out": "run"} | options
    return vestige.fuzz(server=server.url, progress=False, **options)


def run_program(server):
    return subprocess.run([sys.executable, "-I", "run/fault-1.py", server.url], capture_output=True, text=True)


def assert_is_found(fault, seed):
    owner, operation = FAULTS[fault]
    with serving(owner, fault, NOISE / 3 if fault in FAINT else NOISE) as server:
        faults = fuzz(server, seed=seed).summary.faults
    assert faults and len(server.requests) < 1800
    assert operation in (None, *(step.op for group in faults for step in group.fault.script.steps))


@pytest.mark.slow
@pytest.mark.parametrize("fault", IN_CI)
def test_a_planted_fault_is_found(fault):
    assert_is_found(fault, 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_on_any_seed(fault, seed):
    assert_is_found(fault, seed)


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.exhaustive if seed else pytest.mark.slow) for seed in range(20)]
)
def test_a_sound_server_with_batching_noise_passes(seed):
    with serving(OWNERS[seed % 4], noise=NOISE) as server:
        result = fuzz(server, seed=seed)
    assert result.passed, result.unmet
    assert len(server.requests) < 1400 and all(map(result.summary.coverage.ran.get, result.summary.about.operations))


@pytest.mark.parametrize("owner", OWNERS)
def test_a_fault_is_shrunk_to_a_program_that_fails_only_on_the_faulty_server(owner):
    with serving(owner, "empty state") as faulty, serving(owner) as sound:
        # Tokens are fresh in each run. On a chat endpoint, a program's own text may fall short of a cached block.
        for _ in range(5):
            shutil.rmtree("run", ignore_errors=True)
            result = fuzz(faulty, scripts=1)
            assert not result.passed
            faults = [group.fault for group in result.summary.faults]
            if is_shown := faults and len(faults[0].script.steps) <= 3 and "differ by" in run_program(faulty).stderr:
                break
        assert is_shown and "vestige" not in faults[0].code and run_program(sound).returncode == 0


@pytest.mark.slow
def test_the_command_exits_with_3_and_its_script_replays():
    with serving("llamacpp", "stale checkpoint") as faulty, serving("llamacpp") as sound:
        options = ["--tokenizer", "carrier", "--dedicated"]
        ran = command("fuzz", "--server", faulty.url, *options, "--scripts", "2", "--out", "run")
        assert ran.status == 3 and "action=restore" in ran.out and "restore()" in Path("run/report.html").read_text()
        replay = ["--replay", "run/fault-1.json"]
        assert [command("fuzz", "--server", one.url, *options, *replay).status for one in (faulty, sound)] == [3, 0]
        shared = command("fuzz", "--server", faulty.url, "--tokenizer", "carrier", *replay)
        assert shared.status == 2 and "needs --dedicated" in shared.err


def test_without_dedicated_other_users_caches_are_left_alone():
    with serving("llamacpp", "stale checkpoint") as server:
        result = fuzz(server, dedicated=False, scripts=8)
    assert result.passed
    assert {result.summary.about.lacking[op] for op in ("save", "restore", "flush", "flood")} == {"needs --dedicated"}
    assert not any(path.startswith("/slots") or "id_slot" in body for path, body in server.requests)


def test_a_trace_of_the_request_before_is_found_by_twins():
    with serving("vllm", "faint survivor") as server:
        faults = fuzz(server, scripts=7).summary.faults
    assert faults and faults[0].fault.check == "twins"


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"owner": "someone", "lists_tokens": False}, "no log-probabilities"),
        ({"block": 10_000}, "no request that reused"),
        ({"fault": "lossy hit", "block": 1}, "may be a lossy cache"),
        ({"noise": 1.0}, "rounding moves scores"),
    ],
)
def test_a_server_on_which_a_fault_would_not_show_does_not_pass(options, why):
    # Tokens are fresh in each run, and now and then so much noise is reported as a fault.
    for attempt in range(5):
        with serving(**options) as server:
            result = fuzz(server, scripts=1, max_context=400, out=f"run{attempt}")
        if result.summary.verdict != "failed":
            break
    assert result.summary.verdict == "undecided" and why in result.unmet


@pytest.mark.exhaustive
def test_greedy_text_shows_a_gross_fault():
    with serving("someone", "empty state", lists_tokens=False) as server:
        assert fuzz(server, scripts=5).summary.faults[0].fault.check == "warm text against cold"


@pytest.mark.exhaustive
def test_a_chat_endpoint_that_cannot_bypass_its_cache_is_emptied_by_traffic():
    with serving("someone", "no rollback", takes_salt=False, capacity=1500) as server:
        server.engine.offloads = False
        assert fuzz(server, scripts=4).summary.faults


@pytest.mark.parametrize("recovers", [True, False])
def test_a_crash_is_a_fault_with_its_script(recovers):
    crashes = []

    def crash(path, body):
        crashes.extend([path] * (len(body.get("prompt", "")) == 1))
        return (500, "abort") if len(body.get("prompt", "")) == 1 or (crashes and not recovers) else None

    with serving() as server:
        server.intercept = crash
        (group,) = fuzz(server, scripts=7, dedicated=False).summary.faults
    assert group.fault.check == "crash" and ("has not recovered" in group.fault.cause) != recovers
    assert len(group.fault.script.steps) == 1 or not recovers


def test_a_busy_server_has_not_crashed():
    calls = count()
    with serving() as server:
        server.intercept = lambda path, body: (503, "busy") if next(calls) % 29 == 28 else None
        assert fuzz(server, scripts=3).passed


def test_an_adapter_is_asked_for_as_sglang_expects_and_vllm_flushes_external_caches():
    with serving("sglang") as sglang, serving("vllm") as vllm:
        fuzz(sglang, model="legal", scripts=1)
        fuzz(vllm, scripts=1)
    assert {body["lora_path"] for path, body in sglang.requests if path == "/generate"} == {"legal"}
    assert "/reset_prefix_cache?reset_external=true" in dict(vllm.requests)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenizer": None}, "needs --tokenizer"),
        ({"dtype": "bfloat16"}, "does not apply to a server"),
        ({"slot_dir": "nowhere"}, "not a folder"),
        ({"replay": "script.json"}, "cannot take count=-1"),
    ],
)
def test_bad_input_is_refused(options, cause):
    steps = [{"op": "turn", "args": {"count": -1}}]
    Path("script.json").write_text(json.dumps({"dialect": "server", "steps": steps}))
    with serving() as server, pytest.raises(VestigeError, match=cause):
        fuzz(server, **options)
