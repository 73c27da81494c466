"""The llama.cpp engine: against transformers on the same weights, under audits, and under `Context`."""

import copy
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from commands import ROOT, vestige
from gguf_tiny import FAMILIES, engine_of, file_of, stock
from tiny import bundled_tokenizer, random_ids
from transformers import DynamicCache

from vestige import Context, VestigeError, audit
from vestige.auditing.choice import function_arm
from vestige.auditing.state_checks import StateChecks
from vestige.backends.llama_cpp import sequence
from vestige.backends.llama_cpp.engine import LlamaCppEngine
from vestige.checks.subject import Subject
from vestige.core.arm import ARMS
from vestige.core.function import UserFunction
from vestige.core.rendered import Passage
from vestige.core.renderer import Renderer
from vestige.core.state import Slot
from vestige.engine.backend import EngineBackend
from vestige.store.settings import Settings

llama = pytest.importorskip("llama_cpp")
pytestmark = pytest.mark.engines
EXAMPLE = ROOT / "examples" / "llama_cpp_remove.py"
EXAMPLES = runpy.run_path(str(EXAMPLE))
TOKENS = random_ids(40, 0)
FEW = ("--payloads", "label", "--distances", "0", "--max-context", "16", "--out", "run")


def failures(engine, redaction, shapes=((0, 3, 1), (5, 9, 6), (3, 2, 20, 3, 0))):
    runner = EngineBackend(Settings(), Renderer(bundled_tokenizer()), engine)
    assert all(check.passed for check in runner.start([]).gates)
    arm = ARMS[redaction] if isinstance(redaction, str) else function_arm(UserFunction.of("own", redaction))
    *_, sweep = StateChecks(Subject(runner, arm), 256).sweeper.steps(list(shapes), shrink=False)
    return {failure.finding: {cause.code: cause.text for cause in failure.causes} for failure in sweep.failures}


def findings():
    return json.loads(Path("run/summary.json").read_text())["findings"]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_and_state_are_those_of_transformers(family):
    engine, model = engine_of(family), stock(family)
    own, cache = engine.empty(), DynamicCache(config=model.config)
    expected = model(torch.tensor([TOKENS]), past_key_values=cache).logits[0]
    torch.testing.assert_close(engine.extend(own, TOKENS, 0, every=True), expected, atol=1e-2, rtol=0)
    tensors = engine.tensors(own)
    assert len({slot.layer for slot in tensors}) == len(cache.layers)
    for index, layer in enumerate(cache.layers):
        if index in engine.info.windows:
            found, wanted = tensors[Slot(index, "values")][0, 0], layer.values[0].transpose(0, 1).flatten(1)
        else:  # The two lay a head's matrix out differently.
            pair = tensors[Slot(index, "recurrent")], layer.recurrent_states[0]
            found, wanted = (tensor.flatten().sort().values for tensor in pair)
        torch.testing.assert_close(found, wanted, atol=1e-2, rtol=0)


def test_the_files_tokenizer_is_the_models():
    own, expected = LlamaCppEngine.tokenizer_in(Settings(model=file_of("qwen35"))), bundled_tokenizer()
    text = "The code , for Zoë 中, is 4821 .<|im_end|>\n  Done"
    assert Renderer(own).prompt(text) == Renderer(expected).prompt(text)
    assert own.decode(own.encode(text)) == text and own.get_vocab() == expected.get_vocab()


@pytest.mark.parametrize("family", ["qwen35", "granitehybrid"])
def test_seq_rm_leaves_the_recurrent_state_and_a_checkpoint_erases(family):
    assert "twins-recurrent" in failures(engine_of(family), EXAMPLES["remove"], [(5, 9, 6)])["gone"]
    assert not failures(engine_of(family), EXAMPLES["restore"])


@pytest.mark.parametrize("options", [{"dtype": "auto"}, {"quantised": True}, {"kv_bits": 8}, {"kv_bits": 4}])
def test_under_coarse_rounding_a_replay_passes_and_a_lost_token_does_not(options):
    def lose_a_token(request):
        request.cache = request.make_cache()
        request.read(request.input_ids[0, : request.span.start - 1])

    engine = engine_of("llama", **options)
    assert not failures(engine, "replay") and not failures(engine, EXAMPLES["restore"])
    assert list(failures(engine, lose_a_token, [(9, 3, 0)])) == ["intact"]


def test_a_copy_in_another_sequence_and_a_result_that_is_handed_out_again_are_found():
    results = {}

    def keeps_a_copy(request):
        llama.llama_memory_seq_cp(request.cache.memory, 0, llama.llama_n_seq_max(request.cache.context) - 1, -1, -1)
        llama.llama_memory_seq_rm(request.cache.memory, 0, request.span.start, -1)

    def memoises(request):
        EXAMPLES["remove"](request)
        return copy.deepcopy(results.setdefault(tuple(request.input_ids[0, :5].tolist()), copy.deepcopy(request.cache)))

    assert failures(engine_of("llama"), keeps_a_copy, [(5, 9, 0)])["gone"]["twins-storage"] == "state_bytes"
    assert "reuses-state" in failures(engine_of("qwen35"), memoises, [(5, 9, 2)])["gone"]


def test_a_shift_that_the_library_has_not_yet_applied_is_in_the_state():
    engine = engine_of("llama")
    shifted, fresh = engine.empty(), engine.empty()
    engine.extend(shifted, TOKENS, 0), engine.extend(fresh, TOKENS[:5] + TOKENS[9:], 0)
    llama.llama_memory_seq_rm(shifted.memory, 0, 5, 9)
    llama.llama_memory_seq_add(shifted.memory, 0, 9, -1, -4)
    torch.testing.assert_close(*(engine.tensors(one)[Slot(0, "keys")] for one in (shifted, fresh)), atol=1e-3, rtol=0)


def test_an_audit_of_a_file_gives_all_four_findings():
    ran = vestige("audit", "--model", file_of("qwen35"), "--n", "6", *FEW)
    assert findings() == {"gone": "no", "intact": "no", "spoken": "yes", "readable": "yes"}, ran
    assert str(Path(file_of("qwen35")).parent) not in Path("run/summary.json").read_text()


def test_the_example_passes_the_release_gate():
    options = ("--redaction", f"{EXAMPLE}:restore", "--require", "erased", "--n", "1")
    ran = vestige("audit", "--backend", "llama.cpp", "--model", file_of("qwen3next"), *options, *FEW)
    assert (ran.status, findings()["gone"], findings()["intact"]) == (0, "yes", "yes"), ran


def test_state_in_an_unknown_format_is_compared_as_bytes(monkeypatch):
    real = sequence.learn
    monkeypatch.setattr(sequence, "learn", lambda sample, *rest: real(sample + bytes(4), *rest))
    engine = engine_of("qwen3next")
    assert not failures(engine, "replay") and not failures(engine, EXAMPLES["restore"])
    assert "twins-bytes" in failures(engine, EXAMPLES["remove"], [(5, 9, 6)])["gone"]
    assert list(failures(engine, lambda request: request.make_cache(), [(5, 9, 6)])) == ["intact"]
    ran = vestige("audit", "--model", file_of("qwen3next"), "--n", "6", *FEW)
    assert findings() == {"gone": "no", "intact": "no", "spoken": "yes", "readable": "unknown"}, ran
    assert "compared as bytes" in " ".join(ran.out.split()), ran


@pytest.mark.parametrize("stop", [20, 40])
def test_evicting_without_the_parser_leaves_what_evicting_with_it_does(monkeypatch, stop):
    def asked(engine):
        runner = EngineBackend(Settings(), Renderer(bundled_tokenizer()), engine)
        return runner.logits_of(runner.read(runner.prefill([Passage(TOKENS, (range(9, stop),))]).evicted(), [[5, 6]]))

    # This model's attention has no positions, which close up without the parser when the span comes last.
    expected = asked(engine_of("granitehybrid"))
    monkeypatch.setattr(sequence, "learn", lambda *given: None)
    torch.testing.assert_close(asked(engine_of("granitehybrid")), expected, atol=1e-4, rtol=0)


def test_without_the_parser_dropping_from_one_layer_is_not_taken_for_dropping_from_all(monkeypatch):
    monkeypatch.setattr(sequence, "learn", lambda *given: None)
    found = failures(engine_of("llama"), lambda request: request.drop_rows(request.spans, [0]), [(5, 9, 0)])
    assert "takes no `layers`" in found["gone"]["raised"]


def test_a_context_on_a_llama_holds_no_erased_token():
    model = llama.Llama(file_of("qwen35"), n_ctx=512, n_threads=1, n_threads_batch=1, verbose=False)

    def erased(secret):
        turns = [("user", "The room is 14."), ("assistant", "Noted."), ("user", f"The PIN is {secret}.")]
        context = Context.from_messages(
            model, model.tokenizer(), [{"role": one, "content": text} for one, text in turns]
        )
        assert context.erase_text(secret, replacement="?").checkpoint > 0
        assert not any(slot.is_kv for kept in context._state.checkpoints for slot in kept.tensors)
        context.save("context.safetensors")
        return Context.load("context.safetensors", model, model.tokenizer())

    first, second = erased("4821"), erased("7703")
    assert first.generate(5).text == second.generate(5).text and torch.equal(first.logits, second.logits)
    assert first.cache.state_bytes == second.cache.state_bytes != {}
    options = {"payloads": "label", "n": 1, "distances": 0, "probes": "twin", "shape": "5,3,2"}
    assert audit(model=model, tokenizer=model.tokenizer(), backend="llama.cpp", redaction="replay", **options).passed


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cannot load"),
        (lambda data: data[:2000], "cannot load"),
        (lambda data: data[: len(data) // 2], "corrupted or incomplete"),
        (lambda data: data.replace(b"llama", b"alpac", 1), "unknown model architecture"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(damage, cause):
    Path("model.gguf").write_bytes(damage(Path(file_of("llama")).read_bytes()))
    ran = vestige("check", "--model", "model.gguf")
    assert ran.status == 2 and cause in " ".join(ran.err.split()), ran


def test_what_does_not_fit_and_a_missing_binding_are_refused(monkeypatch):
    ran = vestige("audit", "--model", file_of("llama"), "--distances", "5000")
    assert ran.status == 2 and "holds 4,096" in ran.err
    with pytest.raises(VestigeError, match="cannot decode"):
        (engine := engine_of("llama")).extend(engine.empty(), [5] * 4500, 0)
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    ran = vestige("check", "--model", file_of("llama"))
    assert ran.status == 2 and "vestige[llama-cpp]" in ran.err
