"""Saving and loading."""

import copy
import json
import os
from pathlib import Path

import pytest
import torch
from erasing import assert_matches_stock, bits, context_of
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import build, bundled, bundled_tokenizer, random_ids, tiny

from vestige import Context, VestigeError
from vestige.backends.transformers.engine import TransformersEngine

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1" / "context.safetensors"
FORMAT_2 = FORMAT_1.parents[1] / "format-2" / "context.safetensors"
PREFIX, SECRET, SUFFIX = random_ids(9, 0), random_ids(4, 1), random_ids(5, 2)
PATH = Path("context.safetensors")


@pytest.fixture
def model():
    return tiny("qwen3_5")


@pytest.fixture
def context(model):
    context, _ = context_of(model, PREFIX, SECRET, SUFFIX, private=[1], checkpoint_interval=6)
    context.save(PATH)
    return context


@pytest.mark.parametrize("same_transformers", [True, False])
def test_a_file_in_format_1_opens_whole(monkeypatch, same_transformers):
    """Commit 3a29162 wrote it, after a `replace` that kept a reply, a sampled reply and a cut."""
    model, tokenizer = bundled("reference"), bundled_tokenizer()
    with safe_open(FORMAT_1, "pt") as file:
        assert file.metadata()["vestige"] == "1"
        version = json.loads(file.metadata()["header"])["transformers"]
    monkeypatch.setattr(TransformersEngine, "version", version if same_transformers else "5.0.0")
    context = Context.load(FORMAT_1, model, tokenizer)
    assert context._state.position == (63 if same_transformers else 0)
    _, room, kept, pin, sampled, plain = context.handles
    assert [one.span.start for one in context.handles] == [0, 10, 22, 29, 46, 56]
    assert (kept.text, sampled.text, plain.text) == ("The incident", "Mara, s van", " Plain text")
    assert room.text == "<|im_start|>user\nThe room is 14.<|im_end|>\n"
    assert_matches_stock(context, model, context.ids)

    receipt = context.erase(pin, replies="regenerate")
    assert (receipt.checkpoint, receipt.replies_touched) == (29, (sampled,))
    fresh = Context(model, tokenizer)
    for role, text in (("system", "Notes."), ("user", "The room is 14."), ("assistant", "The incident")):
        fresh.append(text, role=role)
    fresh.generate(5, temperature=3.0, top_p=0.9, seed=7)
    fresh.append(" Plain text")
    assert_matches_stock(context, model, fresh.ids)


def test_a_chat_from_format_1_takes_the_newer_calls_and_is_saved_in_format_2():
    model, tokenizer = bundled("reference"), bundled_tokenizer()
    context = Context.load(FORMAT_1, model, tokenizer)
    context.erase(context.handles[-1])
    context.erase_text("4821", replacement="?")
    texts = ["Notes.", "The room is 14.", "The incident", "The PIN is ?."]
    assert [message["content"] for message in context.messages] == texts
    context.sync(context.messages)
    context.save(PATH)
    fresh = Context.from_messages(model, tokenizer, context.messages, checkpoint_interval=64)
    assert bits(Context.load(PATH, model, tokenizer)) == bits(fresh)


def test_a_file_in_format_2_opens_whole_and_goes_on():
    """Commit 1aaa2c3 wrote it, after an `erase_text` and a sampled reply, with a tool that the template never shows."""
    model, tokenizer = bundled("reference"), bundled_tokenizer()
    context = Context.load(FORMAT_2, model, tokenizer)
    assert [one["content"] for one in context.messages] == ["Room 14.", "PIN 4821, ?.", ".storm one reads"]
    assert (context.tools[0]["function"], context.checkpoints[:2]) == ({"name": "charge"}, [12, 29])
    assert_matches_stock(context, model, context.ids)

    old, reply = context.messages, context.handles[2]
    assert context.erase_text("4821").replies_touched == (reply,)
    with pytest.raises(VestigeError, match="erased text back"):
        context.sync(old)
    context.sync([*context.messages, {"role": "user", "content": "Thanks."}])
    # Not bit for bit: another processor rounded its checkpoints.
    assert_matches_stock(context, model, Context.from_messages(model, tokenizer, context.messages).ids)


def test_replies_and_limits_survive(model, context):
    context.generate(4, temperature=1.0)
    context.save(PATH)
    loaded = Context.load(PATH, model)
    assert (loaded.handles, loaded.checkpoints) == (context.handles, context.checkpoints)
    for one in (context, loaded):
        one.erase(one.handles[1], replies="regenerate")
        one.append(random_ids(14, 3))
    assert (bits(loaded), loaded.checkpoints) == (bits(context), context.checkpoints)


def test_an_empty_context_survives(model):
    Context(model).save(PATH)
    loaded = Context.load(PATH, model)
    loaded.append(PREFIX)
    assert_matches_stock(loaded, model, PREFIX)


def test_a_file_saved_after_an_erase_holds_nothing_of_the_span(model):
    contents = []
    for secret in (SECRET, random_ids(11, 3)):
        context, (_, span, _) = context_of(model, PREFIX, secret, SUFFIX, private=[1, 2])
        context.erase(span)
        context.save(PATH)
        with safe_open(PATH, "pt") as file:
            header = file.metadata()["header"]
        for handle in context.handles:
            header = header.replace(str(handle._key), "")
        contents.append((header, {name: t.numpy().tobytes() for name, t in load_file(PATH).items()}))
    assert contents[0] == contents[1]


def test_saving_through_a_link_replaces_the_file_behind_it(model, context):
    link = Path("latest")
    link.symlink_to(PATH)
    context.erase(context.handles[1])
    context.save(link)
    assert link.is_symlink() and Context.load(PATH, model).ids == context.ids


def test_a_models_name_is_refused(context):
    with pytest.raises(VestigeError, match="a loaded transformers model, not str"):
        Context.load(PATH, "carrier")


def test_under_another_transformers_release_the_tokens_are_read_again(model, context, monkeypatch):
    monkeypatch.setattr(TransformersEngine, "version", "5.0.0")
    loaded = Context.load(PATH, model)
    assert loaded._state.position == 0
    assert (bits(loaded), loaded.checkpoints) == (bits(context), context.checkpoints)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: build("qwen3_5", seed=1), "another model"),
        (lambda: tiny("llama"), "another model"),
        (lambda: build("qwen3_5").bfloat16(), "another dtype"),
        (lambda: build("qwen3_5", rms_norm_eps=0.1), "not the settings"),
    ],
)
def test_another_models_file_is_refused(context, other, message):
    with pytest.raises(VestigeError, match=f"{PATH}: saved with .*{message}"):
        Context.load(PATH, other())


def test_another_sliding_window_is_refused():
    context_of(build("gemma3", sliding_window=100), PREFIX)[0].save(PATH)
    with pytest.raises(VestigeError, match="not the settings"):
        Context.load(PATH, build("gemma3", sliding_window=200))


def test_another_tokenizer_is_refused():
    tokenizer = copy.deepcopy(bundled_tokenizer())
    tokenizer.add_tokens(["another"])
    with pytest.raises(VestigeError, match="another tokenizer"):
        Context.load(FORMAT_1, bundled("reference"), tokenizer)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "cannot read"),
        (lambda data: data[:-100], "cannot read"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        (lambda data: data.replace(b'length\\":9', b'length\\":8'), "damaged"),
        (lambda data: data.replace(b"state/logits", b"state/logitz"), "damaged"),
        (lambda data: data.replace(b'"vestige":"2"', b'"vestige":"3"'), "format '3'; this release reads up to 2"),
    ],
)
def test_a_damaged_file_is_refused(model, context, damage, message):
    PATH.write_bytes(damage(PATH.read_bytes()))
    with pytest.raises(VestigeError, match=message):
        Context.load(PATH, model)


def test_other_files_and_bad_paths_are_refused(model, context):
    save_file({"weight": torch.ones(1)}, "weights.safetensors")
    with pytest.raises(VestigeError, match="not a saved context"):
        Context.load("weights.safetensors", model)
    with pytest.raises(VestigeError, match="cannot read missing"):
        Context.load("missing", model)
    with pytest.raises(VestigeError, match="cannot write"):
        context.save("missing/context.safetensors")


@pytest.mark.parametrize(("error", "raised"), [(OSError, VestigeError), (KeyboardInterrupt,) * 2])
def test_a_failed_save_leaves_the_old_file_and_no_draft(context, monkeypatch, error, raised):
    def fail(_):
        raise error

    before = PATH.read_bytes()
    context.append(SUFFIX)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        context.save(PATH)
    assert (list(Path().iterdir()), PATH.read_bytes()) == ([PATH], before)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_only_its_owner_can_read_the_file(context):
    assert PATH.stat().st_mode & 0o777 == 0o600
