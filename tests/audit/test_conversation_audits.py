"""Audits of conversations: several spans, echoes, scrubbers, and the redactions that engines ship."""

import json
import re
from pathlib import Path

import pytest
import torch
from commands import ROOT, rows_of, vestige
from tiny import build, bundled_tokenizer, started_backend

import vestige as api
from vestige.core.arm import ARMS
from vestige.core.rendered import Passage

CARD = r"\d(?:[ -]?\d){12,18}"
CHAT = [
    {"role": "user", "content": "Renew order 318.<redact> My card number is {secret}.</redact>"},
    {"role": "assistant", "content": "I used <redact>{secret}</redact>, and it went through."},
    {"role": "user", "content": "Thanks."},
    {"role": "assistant", "content": "You are welcome."},
]


def items(messages, **fields):
    Path("chat.jsonl").write_text(json.dumps({"payload": "card", "messages": messages, **fields}))
    return "chat.jsonl"


def audit(**settings):
    return api.audit(**{"model": "agent", "n": 2, "distances": 0, "probes": "twin", "progress": False} | settings)


def page_of(result):
    return (result.folder / "report.html").read_text(encoding="utf-8")


def test_from_a_chat_log_to_a_verdict_with_no_real_value_stored():
    log = ROOT / "examples/chats.jsonl"
    done = vestige("audit", "--model", "agent", "--items", log, "--find", CARD, "--n", 8, "--probes", "direct,twin")
    assert done.status == 0 and "NOT ERASED" in done.out and "spoken: yes" in done.out
    stored = "".join(path.read_text(encoding="utf-8") for path in Path("vestige-runs").glob("*/*.*")) + done.out
    real = set(re.findall(CARD, log.read_text()))
    assert real and not any(value in stored for value in real)


@pytest.mark.slow
def test_every_span_is_erased_and_the_sweep_has_several_too():
    result = audit(items=items(CHAT), redaction=f"{ROOT}/examples/checkpoint.py:redact", max_context=16)
    assert result.passed and any(len(shape) > 3 for shape in result.summary.sweep.shapes)


def test_a_function_for_one_span_is_pointed_to_spans():
    with pytest.raises(api.VestigeError, match="2 spans: use request.spans"):
        audit(items=items(CHAT), redaction=lambda request: request.drop_rows(request.span))


def test_an_echo_is_never_erased_and_is_named():
    echoing = [CHAT[0], {"role": "assistant", "content": "I used {secret}."}, *CHAT[2:]]
    result = audit(items=items(echoing), redaction="replay", require="erased")
    assert result.summary.findings.gone == "no" and "message 2 (assistant)" in result.unmet
    assert "message 2 (assistant)" in page_of(result)


def test_an_echo_that_the_model_writes():
    asking = [{"role": "user", "content": CHAT[0]["content"] + " What is the card number?"}]
    left = {"role": "assistant", "generate": True}
    result = audit(items=items([*asking, left]), redaction="replay", require="erased", n=1)
    assert result.summary.findings.gone == "no" and "(assistant, written by the model)" in result.unmet
    marked = audit(items=items([*asking, left | {"redact": True}]), redaction="replay", n=1, shape=(5, 3, 2))
    assert marked.summary.findings.gone == "yes"


def test_a_fixed_secret_that_is_written_out_is_said_plainly():
    values = [f"4242 4242 {number}173 90{number}5" for number in range(8)]
    fixed = [{"payload": "card", "messages": CHAT, "candidates": values, "secret": value} for value in values]
    Path("fixed.json").write_text(json.dumps(fixed))
    done = vestige("audit", "--model", "agent", "--items", "fixed.json", "--probes", "direct")
    said = " ".join(done.out.split())
    assert "spoken: yes" in said and "in 8 of 8 tries" in said and "Leave `secret` out" in said
    assert "no leak was shown" not in said


def substituting(pattern, replacement, keys=None):
    def scrub(messages):
        return [
            {
                key: json.loads(re.sub(pattern, replacement, json.dumps(value))) if not keys or key in keys else value
                for key, value in message.items()
            }
            for message in messages
        ]

    return scrub


@pytest.mark.parametrize("name", ["scrub_regex", "scrub_presidio"])
def test_a_right_scrubber_is_erased(name):
    result = audit(payloads="card", n=8, scrubber=f"{ROOT}/examples/{name}.py:scrub", require="erased")
    assert (result.verdict, result.passed) == ("erased", True)


@pytest.mark.parametrize(
    ("scrubber", "shown"),
    [
        (substituting(CARD, lambda found: "****" + found[0][-4:]), r"\*\*\*\*\d{4}"),
        (substituting(CARD, "[CARD]", keys=["content"]), "tool_calls"),
        (substituting(r"\d(?: ?\d){12,18}", "[CARD]"), r"\d{4}-\d{4}"),
    ],
    ids=["keeps the last four", "misses tool arguments", "misses dashes"],
)
def test_a_wrong_scrubber_is_not_and_the_text_is_shown(scrubber, shown):
    result = audit(payloads="card", n="auto", scrubber=scrubber, require="erased")
    assert result.summary.findings.gone == "no" and not result.passed
    assert re.search(f"the scrubbed text depends on the secret.*{shown}", page_of(result), re.I)


def chats(*texts):
    lines = (json.dumps({"messages": [{"role": "user", "content": text}]}) + "\n" for text in texts)
    Path("chats.jsonl").write_text("".join(lines))
    return "chats.jsonl"


def shared(result):
    texts = [json.dumps([row.get("twins"), row.get("fresh")]) for row in rows_of(result.folder).values()]
    return " ".join([result.unmet or "", (result.folder / "manifest.json").read_text(), *texts])


@pytest.mark.parametrize("line", [1, 3], ids=["among the items", "after them"])
def test_a_scrubber_fails_on_any_chat_of_a_file_and_the_line_is_named(line):
    texts = ["Zanzibar: pay with 6011 0009 9013 9424."] * 3
    texts[line - 1] += " Zanzibar 6011.0009.9013.9424 Zanzibar"
    scrubber = f"{ROOT}/examples/scrub_regex.py:scrub"
    result = audit(items=chats(*texts), find=r"\d(?:[ .-]?\d){12,18}", n=1, scrubber=scrubber, require="erased")
    assert (result.summary.findings.gone, result.passed) == ("no", False)
    said = f"Line {line}, message 1 (user), content: the scrubber leaves a card number (written '####.####.####.####')"
    assert said in result.unmet and not re.search("Zanzibar|9424", shared(result))
    assert vestige("verify", result.folder).status == 0


def test_a_scrubber_that_knows_a_format_gets_candidates_of_that_format():
    scrubber = substituting(r"ACC-[1-9]\d{5}", "[ID]")
    result = audit(items=chats("Close ACC-481920 and ACC-775310."), find=r"ACC-[1-9]\d{5}", scrubber=scrubber)
    assert "in the file&#39;s one chat, with 2 copies" in page_of(result)
    assert result.passed and not re.search("481920|775310", (result.folder / "items.jsonl").read_text())


def test_a_scrubber_that_raises_on_an_item_is_not_quoted():
    def scrub(messages):
        return int(messages[0]["content"])

    with pytest.raises(api.VestigeError, match="raised ValueError at .*on the chat at line 1") as raised:
        audit(items=chats("Zanzibar 6011 0009 9013 9424."), find=CARD, scrubber=scrub)
    assert "Zanzibar" not in str(raised.value) and not (raised.value.__cause__ or raised.value.__context__)


def test_a_scrubber_that_drops_the_history_damages_it():
    result = audit(payloads="card", scrubber=lambda messages: messages[:1])
    assert result.summary.headline == "ERASED BUT CONTEXT DAMAGED" and not result.passed


def test_every_arm_takes_several_spans():
    names = [name for name, arm in ARMS.items() if not arm.argument and arm.build and arm.order < 100]
    model = build("qwen3_5", len(bundled_tokenizer()))
    local = [name for name in names if not any("server" in need for need in ARMS[name].needs)]
    result = audit(
        model=model, tokenizer=bundled_tokenizer(), items=items(CHAT), n=1, arms=[*local, "mask:1"], probes="rank,twin"
    )
    identical = {cell.arm for cell in result.cells if cell.residue and cell.residue.identical}
    assert identical == {"replay", "placeholder", "sham"} and len(result.cells) > 15
    assert all(row["finite"] for row in rows_of(result.folder).values() if "finite" in row)


@pytest.mark.parametrize(
    ("arm", "family", "gone"),
    [
        ("trim-kv", "llama", "yes"),
        ("trim-kv", "qwen3_5", "no"),
        ("placeholder", "qwen3_5", "yes"),
        ("sink-window", "llama", "no"),
        ("evict-shift", "llama", "no"),
    ],
)
def test_the_redactions_that_engines_ship(arm, family, gone):
    model = build(family, len(bundled_tokenizer()))
    result = audit(model=model, tokenizer=bundled_tokenizer(), items=items(CHAT), n=1, redaction=arm, shape=(9, 3, 2))
    assert (result.summary.findings.gone, result.passed) == (gone, gone == "yes")


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_shifted_keys_of_the_first_attention_layer_equal_a_fresh_prefill(family):
    """On llama they depend on the token and its position alone; on a hybrid their lengths at least are kept."""
    backend = started_backend(build(family, len(bundled_tokenizer())))
    passage = Passage(list(range(10, 40)), (range(5, 9), range(15, 22)))
    prefill, kept = backend.prefill([passage]), passage.without(*passage.spans)
    shifted, evicted = (backend.inspect(state, 0).snapshot for state in (prefill.shifted(), prefill.evicted()))
    slot = min(slot for slot in shifted.tensors if slot.kind == "keys")
    assert shifted.next_position == len(kept) and not torch.allclose(shifted.tensors[slot], evicted.tensors[slot])
    torch.testing.assert_close(shifted.tensors[slot].norm(dim=3), evicted.tensors[slot].norm(dim=3))
    if family == "llama":
        fresh = backend.fresh_prefill(kept, list(range(len(kept))), [len(kept)])
        torch.testing.assert_close(shifted.tensors[slot], fresh[slot], atol=1e-4, rtol=0)
