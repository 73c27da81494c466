"""The chat example, the benchmark and the snippets of the how-to page."""

import io
import re
import runpy
from pathlib import Path

import pytest
from tiny import build, bundled, bundled_tokenizer

from vestige import Context

ROOT = Path(__file__).parents[2]
EXAMPLE = str(ROOT / "examples" / "chat_forget.py")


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


def test_the_benchmark_erases_each_turn_of_the_tail_and_can_miss_its_targets():
    make = runpy.run_path(str(ROOT / "benchmarks" / "erase.py"))["Benchmark"]
    model = build("lfm2", vocabulary=len(bundled_tokenizer()))
    benchmark = make(model, tokens=400, tail=100, turn=40, repeats=1)
    result = benchmark.measure(checkpoint_interval=128, checkpoint_spacing=100)
    *tail, middle, start = result["erases"]
    assert len(tail) >= 2 and all(row["calls"] <= 2 and row["same_bits"] for row in tail)
    assert start["position"] == 0 and 400 > start["tokens_replayed"] > middle["tokens_replayed"] > 0
    assert result["tokens"] >= 400 and benchmark.logit_difference < 1e-4
    for fresh, word in ((1e-9, "MISSED"), (1e9, "met")):
        benchmark.fresh = {"stock": fresh, "fused": fresh}
        assert f"{word}: any turn in the last 100" in benchmark.table(result)
        assert f"{word}: no erase takes over" in benchmark.table(result)
    with pytest.raises(ValueError, match="at least 1024 tokens"):
        make(model, tokens=100)


def test_the_snippets_of_the_how_to_page_run():
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "erasing.md").read_text("utf-8"), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})
