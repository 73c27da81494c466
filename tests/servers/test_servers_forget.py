"""The plug-in in a real vLLM server. `make test-vllm` runs these, and CI those that are not exhaustive."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from engines import fuzz, plant
from forgetting import KEY, application, attention_only, text

pytestmark = [pytest.mark.engines, pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="run make test-vllm")]
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module", params=["carrier", pytest.param("attention only", marks=exhaustive)])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    with application(folder, model="carrier" if request.param == "carrier" else attention_only(folder)) as app:
        app.is_hybrid = request.param == "carrier"
        yield app


@pytest.fixture
def app(served):
    plant(served.folder, None)
    return served


def shared_opening(app, name):
    """A system prompt, and a question after it that another chat has had a hit on."""
    system = text(name, 300)
    for chat in ("first", "second"):
        app.ask(f"{name}-{chat}", system + text(chat, 20))
    return system, system + text("second", 20)


def left_by_twins(app, name):
    """The cache's memory after each of three chats. The first two are the same, and the third has another secret."""
    system, _ = shared_opening(app, name)
    left = []
    for secret in (1, 1, 2):
        app.chat(name, system, secret)
        app.forget(name)
        left.append(app.digest())
    return left


def test_twins_leave_the_same_bytes_after_forget(app):
    one, repeat, twin = left_by_twins(app, "forgotten")
    assert one == repeat == twin and one["blocks"]


def test_twins_leave_different_bytes_after_a_reset(app):
    def reset():
        assert app.post("/reset_prefix_cache").json()["success"]

    left = []
    for secret in (1, 1, 2):
        before = app.blocks()
        app.chat("reset-twin", text("reset-twin", 300), secret)
        reset()
        left.append(app.blocks() - before)
        app.forget("reset-twin")
    assert left[0] == left[1] != left[2]


def test_recurrent_blocks_that_are_not_zeroed_are_caught(app):
    plant(app.folder, "recurrent blocks kept")
    one, _, twin = left_by_twins(app, "recurrent")
    assert (one["memory"] != twin["memory"]) == app.is_hybrid


@pytest.mark.parametrize("fault", [None, "shared blocks zeroed"])
def test_other_chats_keep_their_hits_and_their_outputs(app, fault):
    name = f"beside {fault}"
    system, question = shared_opening(app, name)
    before = app.ask(f"{name}-second", question)
    app.chat(name, system, 1)
    plant(app.folder, fault)
    receipt = app.forget(name)
    assert receipt["zeroed_blocks"] and receipt["shared_blocks"] and before[0] == 256
    assert (app.ask(f"{name}-second", question) == before) == (fault is None)
    assert app.ask(name, system + text(1, 150))[0] == 256


def test_a_shared_block_goes_with_its_last_user_and_an_untagged_request_keeps_it(app):
    before = app.blocks()
    shared_opening(app, "last")
    app.forget("last-first")
    assert app.blocks() - before
    assert app.forget("last-first")["shared_blocks"] and not app.forget("last-first")["shared_with_untagged"]
    app.forget("last-second")
    assert not app.forget("last-first")["shared_blocks"]
    assert app.blocks() <= before

    _, question = shared_opening(app, "untagged")
    app.ask(None, question)
    assert all(app.forget(f"untagged-{chat}")["shared_with_untagged"] for chat in ("first", "second", "second"))
    assert app.ask(None, question)[0] == 256


@pytest.mark.parametrize("fault", [None, "reused blocks kept"])
def test_nothing_stays_in_a_block_that_went_to_another_request(app, fault):
    plant(app.folder, fault)
    left = []
    for secret in (1, 2):
        before = app.blocks()
        app.ask("earlier", text(secret, 100))
        app.ask("later", text("short", 5))  # It is given the block just freed, and fills little of it.
        assert app.forget("earlier")["zeroed_blocks"] == 0
        left.append(app.blocks() - before)
        app.forget("later")
    # vLLM itself zeroes the attention blocks of a hybrid, but not what its recurrent state leaves of a page.
    assert (left[0] == left[1]) == (fault is None)


def test_a_running_request_is_aborted_and_its_neighbour_is_not(app):
    prompt, before = text("neighbour", 140), app.blocks()
    alone = app.ask("neighbour", prompt, 40)[1]
    with app.streaming("running", text("running", 200), 3000) as own, app.streaming("neighbour", prompt, 40) as other:
        assert app.forget("running")["aborted_requests"] == 1
        assert list(own)[-1]["finish_reason"] == "abort"
        written = [token for event in other for token in event["token_ids"]]
    assert len(written) > 30 and written == alone[-len(written) :]
    app.forget("neighbour")
    assert app.blocks() <= before


def test_the_receipt_is_only_counts_and_forgetting_twice_is_harmless(app):
    app.chat("twice", [], 1)
    receipt, after = app.forget("twice"), app.digest()
    counts = {"shared_blocks": 0, "shared_with_untagged": 0, "aborted_requests": 0, "requests": 3, "workers": 1}
    assert receipt == {"result": "forgotten", "zeroed_blocks": receipt["zeroed_blocks"], **counts}
    assert app.forget("twice") == receipt | {"zeroed_blocks": 0} and app.digest() == after


MESSAGES = {"messages": [{"role": "user", "content": "My code is 1234."}], "max_tokens": 2}


@pytest.mark.parametrize("by", ["field", "header"])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "My code is 1234.", "max_tokens": 2, "stream": True}),
        ("/v1/chat/completions", MESSAGES | {"n": 2}),
        ("/v1/messages", MESSAGES),
        ("/v1/responses", {"input": "My code is 1234.", "max_output_tokens": 2}),
        ("/generative_scoring", {"query": "My code is", "items": [" 1234."], "label_token_ids": [50, 51]}),
    ],
)
def test_a_tag_counts_on_every_route(app, path, body, by):
    before, session = app.blocks(), f"{path} by {by}"
    field, header = ({"session_id": session}, {}) if by == "field" else ({}, {"X-Session-ID": session})
    app.post(path, json=body | field | {"model": "served"}, headers=header).raise_for_status()
    assert app.forget(session)["zeroed_blocks"] and app.blocks() <= before


def test_a_request_with_two_tags_is_refused_and_leaves_nothing(app):
    before = app.blocks()
    answer = app.post("/v1/completions", json=app.body("one", text(0, 20), 2), headers={"X-Session-ID": "other"})
    assert answer.status_code == 400 and "different conversations" in answer.text and app.blocks() == before


def test_the_kernels_scratch_memory_is_zeroed_too(app):
    def scratch(value):
        call = {"method": "replace_scratch", "args": [value]}
        return app.post("/collective_rpc", json=call).raise_for_status().json()["results"]

    app.ask("scratch", text("scratch", 20))
    scratch("7")
    assert scratch("7") == ["7"]
    app.forget("scratch")
    assert scratch("0") == ["0"]


def test_a_conversation_that_this_server_never_saw_is_no_success(app):
    answer = app.post("/v1/forget", json={"session_id": "elsewhere"})
    assert (answer.status_code, answer.json()["result"]) == (404, "unknown") and "elsewhere" not in answer.text
    for body in ({}, {"session_id": ""}, {"session_id": ["a", "b"]}, {"session": "a"}):
        assert app.post("/v1/forget", json=body).status_code in (400, 422)


def test_a_conversation_that_drops_out_of_the_bookkeeping_is_forgotten_first(app):
    before = app.blocks()
    app.chat("oldest", text("oldest", 300), 1)  # Too many blocks for the small ledger, beside those of the newest.
    own = app.blocks() - before
    plant(app.folder, "small ledger")
    app.ask("newest", text("newest", 1200))
    assert own and not own & app.blocks()
    assert app.forget("oldest")["zeroed_blocks"] == 0 and app.forget("newest")["zeroed_blocks"] >= 10


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_it_is_refused_without_the_api_key(app, headers):
    app.ask("guarded", text("guarded", 20))
    with httpx.Client(base_url=app.base_url, headers=headers, trust_env=False) as stranger:
        assert stranger.post("/v1/forget", json={"session_id": "guarded"}).status_code == 401
        assert stranger.get("/v1/cache_digest").status_code == 401
    assert app.forget("guarded")["zeroed_blocks"]


@exhaustive
@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (None, None),
        ("recurrent blocks kept", "gone at rest"),
        ("shared blocks zeroed", "warm against cold"),
        ("all evicted", "hits kept after forget"),
    ],
)
def test_the_fuzzer_finds_a_wrong_forget(app, monkeypatch, fault, check):
    if fault == "recurrent blocks kept" and not app.is_hybrid:
        pytest.skip("it has no recurrent blocks")
    monkeypatch.setenv("VESTIGE_API_KEY", KEY)
    plant(app.folder, fault)
    result = fuzz(str(app.base_url), scripts=1 if fault else 2, max_context=900)
    assert [group.fault.check for group in result.summary.faults] == [check] * bool(fault)
    assert fault or (
        result.passed and {"gone at rest", "hits kept after forget"} <= result.summary.coverage.checks.keys()
    )


@exhaustive
@pytest.mark.parametrize(
    ("flags", "workers"),
    [((), 1), *(((f"--{kind}-parallel-size", 2), 2) for kind in ("tensor", "pipeline", "data"))],
    ids=["one worker", "tensor parallel", "pipeline parallel", "data parallel"],
)
def test_under_load_in_a_small_cache_answers_stay_right_and_nothing_is_left(tmp_path, flags, workers):
    system = text("system", 140)

    def chat(number):
        rng, prompt, answers = random.Random(number), system, []
        for turn in range(3):
            prompt = prompt + text(f"{number}/{turn}", rng.choice((9, 70, 130)))
            answers.append((prompt, app.ask(f"chat-{number}", prompt, 40)[1]))
            if rng.random() < 0.4:
                app.forget(f"chat-{number}")
        return answers

    small = ("--max-model-len", 768, "--num-gpu-blocks-override", 20)
    with application(tmp_path, *small, *flags) as app, ThreadPoolExecutor(6) as pool:
        before = app.blocks()
        chats = list(pool.map(chat, range(6)))
        assert {app.forget(f"chat-{number}")["workers"] for number in range(6)} == {workers}
        assert app.blocks() <= before
        for prompt, answer in (turns[-1] for turns in chats):
            assert app.ask("alone", prompt, 40)[1] == answer
            app.forget("alone")


@exhaustive
def test_once_a_worker_has_failed_to_zero_a_block_no_forget_succeeds(tmp_path):
    with application(tmp_path) as app:
        app.ask("chat", text(0, 100))
        plant(tmp_path, "zeroing fails")
        app.ask("later", text(1, 5))
        plant(tmp_path, None)
        answer = app.post("/v1/forget", json={"session_id": "chat"})
    assert answer.status_code == 500 and "failed to zero" in answer.text


@exhaustive
@pytest.mark.parametrize(("plugins", "status"), [(None, 404), ("vestige_forget", 200)])
def test_it_is_off_unless_asked_for_and_so_are_digests(tmp_path, plugins, status):
    with application(tmp_path, VLLM_PLUGINS=plugins, VESTIGE_CACHE_DIGEST=None if plugins else "1") as app:
        app.ask("chat", text(0, 20))
        assert app.post("/v1/forget", json={"session_id": "chat"}).status_code == status
        assert app.get("/v1/cache_digest").status_code == 404


@exhaustive
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--kv-transfer-config", '{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}'), "a KV connector"),
        (("--prefix-match-unit", 32), "hits within a block"),
    ],
)
def test_a_set_up_with_copies_out_of_reach_does_not_start(tmp_path, flags, cause):
    model = attention_only(tmp_path) if "connector" in cause else "carrier"
    with (
        pytest.raises(AssertionError, match=f"cannot run on this server: {cause}"),
        application(tmp_path, *flags, model=model),
    ):
        pass
