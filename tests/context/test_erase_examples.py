"""The examples, the benchmark and the snippets of the how-to page."""

import io
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from chatting import agent_tokenizer, chat_model, writing
from tiny import build, bundled, bundled_tokenizer

from vestige import Context

ROOT = Path(__file__).parents[2]
EXAMPLE = str(ROOT / "examples" / "chat_forget.py")
AGENT = str(ROOT / "examples" / "agent_loop.py")


def typed(monkeypatch, *lines):
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines)))


def test_the_chat_forgets_a_message_and_the_replies_after_it(monkeypatch, capsys):
    typed(
        monkeypatch,
        *("/forget", "Hello.", "The PIN is 4821.", "Thanks.", "/show", "/forget 2", "/show"),
        *("/forget 2", "/forget", "/frget", "/quit", "Never read."),
    )
    monkeypatch.setattr("sys.argv", [EXAMPLE])
    # The example quietens transformers, which must not outlast this test.
    for name in ("set_verbosity_error", "disable_progress_bar"):
        monkeypatch.setattr(f"transformers.logging.{name}", lambda: None)
    runpy.run_path(EXAMPLE, run_name="__main__")
    before, after = capsys.readouterr().out.split("Forgot message 2. Replies dropped: 2.")
    assert "No such message. You can forget: nothing." in before
    assert "4821" in before and before.count("model: ") == 3
    assert "4821" not in after and "Hello." in after and "Thanks." in after
    assert "You can forget: 1, 3." in after and "Forgot message 3." in after and "Type a message" in after
    assert "model: " not in after


def test_the_chat_shows_a_models_escapes_harmlessly(monkeypatch, capsys):
    def write_escapes(module, inputs, logits):
        logits[..., bundled_tokenizer().encode("\x1b")] = 1e4

    typed(monkeypatch, "Hello.", "/show", "\udc80")
    model = bundled("reference")
    with model.lm_head.register_forward_hook(write_escapes):
        runpy.run_path(EXAMPLE)["chat"](Context(model, bundled_tokenizer()))
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and "model: \\x1b" in shown and "error: the text is not valid" in shown


def test_the_agent_calls_its_tool_and_what_it_forgot_does_not_come_back(monkeypatch, capsys):
    tokenizer = agent_tokenizer()
    replies = ("Code 4821.", "CALL track(318)", "Oslo.", "Noted.", "CALL track(318)", "In Oslo.", "Bye.")
    tokens = [token for text in replies for token in (*tokenizer.encode(text), tokenizer.eos_token_id)]
    typed(monkeypatch, "My code is 4821.", "Where is 318?", "/forget 4821", "Thanks.", "/show", "/forget REX", "/x")
    with writing(tokens):
        runpy.run_path(AGENT)["chat"](Context(chat_model(), tokenizer))
    before, after = capsys.readouterr().out.split("Turns changed: 2. Replies written again: 3.")
    assert "model: Code 4821." in before and "tool: Order 318 is in Oslo." in before
    assert "4821" not in after and "My code is [forgotten]." in after and "In Oslo." in after
    assert "remains in messages[5]" in after and "Type a message" in after


@pytest.mark.engines
def test_on_smollm2_the_agent_recalls_a_code_until_it_is_forgotten():
    lines = ("My door code is 4821.", "Where is order 318?", "What is my door code?", "/forget 4821")
    said = "\n".join((*lines, "What is my door code?", "/show"))
    shown = subprocess.run([sys.executable, AGENT], input=said, capture_output=True, text=True, check=True).stdout
    before, after = shown.split("Turns changed")
    assert "4821" in before.split("tool: Order 318 is in Oslo.")[1]
    assert "4821" not in after and "Order 318 is in Oslo." in after


def test_the_benchmark_erases_each_turn_of_the_tail():
    make = runpy.run_path(str(ROOT / "benchmarks" / "erase.py"))["Benchmark"]
    model = build("lfm2", vocabulary=len(bundled_tokenizer()))
    benchmark = make(model, tokens=400, tail=100, turn=40, repeats=1)
    result = benchmark.measure(checkpoint_interval=128, checkpoint_spacing=100)
    *tail, middle, start = result["erases"]
    assert len(tail) >= 2 and all(row["calls"] <= 2 and row["same_bits"] for row in tail)
    assert start["position"] == 0 and 400 > start["tokens_replayed"] > middle["tokens_replayed"] > 0
    assert result["tokens"] >= 400 and benchmark.logit_difference < 1e-4
    assert benchmark.table(result).endswith("the same logits, bit for bit.")
    with pytest.raises(ValueError, match="at least 1024 tokens"):
        make(model, tokens=100)


@pytest.mark.filterwarnings("error::vestige.LeftoverWarning")
def test_the_snippets_of_the_how_to_page_run():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "erasing.md").read_text("utf-8"), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})
