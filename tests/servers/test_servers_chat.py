"""Chat endpoints: turns, optional fields, and scores from top log-probabilities."""

import json

import pytest
from toy_audits import ITEM, advice, answers, audit, exercised

from vestige.servers.adapter import Step
from vestige.servers.top_scores import candidate_scores

CALL = {"id": "1", "type": "function", "function": {"name": "look_up", "arguments": '{"who": "me"}'}}
CHAT = {
    "tools": [{"type": "function", "function": {"name": "look_up", "parameters": {}}}],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Look up my PIN."},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "Found.<redact> The PIN is {secret}.</redact>"},
        {"role": "assistant", "content": "Done."},
    ],
    "question": "What is the PIN?",
    "candidates": ITEM["candidates"],
}


def bodies(server):
    return [body for _, body, _ in server.requests if body]


@pytest.mark.parametrize("scenario", ["edit", "next-request"])
def test_a_fault_shows_in_answers_ranks_and_twins(toy, scenario):
    server = toy("someone", scenario, rolls_back=False, block=1)
    result = audit(server, scenario=scenario, request_fields=['user="app"'])
    assert answers(result) == ("leak", "yes", "yes") and exercised(result) == 1
    assert result.summary.cell("custom", 0, scenario).top1 == 8
    assert {body["user"] for body in bodies(server)} == {"app"} and "vLLM" not in advice(result)


def test_without_log_probabilities_only_answers_are_read(toy):
    assert answers(audit(toy("someone", "edit", lists_tokens=False), 4)) == ("leak", "unknown", "yes")


@pytest.mark.parametrize(("owner", "block"), [("someone", 16), ("someone", 128), ("vllm", 128)])
def test_a_conversation_is_audited_as_it_stands(toy, owner, block):
    server = toy(owner, "edit", block=block)
    result = audit(server, 1, CHAT, probes="direct")
    assert exercised(result) == 1 and result.summary.cell("custom", 0, "edit").exact == 1
    if owner == "someone":
        sent = next(body for body in bodies(server) if "The PIN is" in json.dumps(body))
        roles = [message["role"] for message in sent["messages"]]
        assert roles == ["system", "user", "assistant", "user", "assistant", "tool", "assistant", "user"]
        assert sent["messages"][4]["tool_calls"] == [CALL] and sent["tools"] == CHAT["tools"]


def test_fields_that_the_endpoint_refuses_are_left_out(toy):
    server = toy("someone")

    def strict(path, body):
        if "max_tokens" in body:
            return 400, "Unsupported parameter: use 'max_completion_tokens' instead"
        return (400, "unknown field") if "reasoning_effort" in body or body.get("top_logprobs", 0) > 11 else None

    server.intercept = strict
    audit(server, 1, probes="rank", request_fields={"chat_template_kwargs": {"style": "short"}})
    assert {body["top_logprobs"] for body in bodies(server)[10:] if "logprobs" in body} == {10}
    last = bodies(server)[-1]
    assert last["chat_template_kwargs"] == {"enable_thinking": False, "style": "short"}
    assert "max_completion_tokens" in last and "reasoning_effort" not in last


def test_a_candidate_is_found_past_a_lead_in_and_beside_the_chosen_token():
    lead = Step("PIN:", {"PIN:": -0.1, "No": -12.0})
    written = [lead, Step(" 48", {" 48": -0.1, " 7": -6.0}), Step("21.", {"21.": -0.1, "3": -4.0})]
    scores = candidate_scores(written, ["4821", "4833", "7000", "9999"])
    assert scores == sorted(scores, reverse=True) and len(set(scores)) == 4
