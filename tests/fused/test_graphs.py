"""Piecewise graphs give what plain calls give, and change no finding."""

import copy

import pytest
import replayed_ops
import torch
from faults import FAULTS
from tiny import build, bundled_tokenizer, random_ids, runner_around, runner_of, self_checks_of

import vestige
from vestige.backends.transformers.batched import capture
from vestige.backends.transformers.batched.model import BatchedModel
from vestige.backends.transformers.kernels.graphs import PiecewiseGraphs
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.engine.embeddings import poisoning

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    replayed_ops.install(monkeypatch)


def model_of(family="qwen3_5"):
    """With heads that the Triton kernels take."""
    sizes = {"head_dim": 16}
    if family == "qwen3_5":
        sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_hidden_layers": 2}
        sizes |= {"layer_types": ["linear_attention", "full_attention"]}
    return build(family, len(bundled_tokenizer()), **sizes).to(DEVICE)


def failed(engine):
    return {check.name for check in self_checks_of(engine, random_ids(300, 0)).run() if not check.passed}


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("family", ["qwen3_5", "llama", "gemma3"])
def test_the_self_checks_pass_on_graphs(family, dtype):
    engine = BatchedModel(LoadedModel(model_of(family).to(dtype)))
    assert engine.fusion.graphs
    assert failed(engine) == set()


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_self_checks_on_graphs(fault, dtype):
    engine = BatchedModel(LoadedModel(model_of().to(dtype)))
    with FAULTS[fault]():
        assert failed(engine)


@pytest.mark.parametrize("size", capture.SIZES)
def test_the_self_checks_try_each_size(size):
    engine = BatchedModel(LoadedModel(model_of()))
    del engine.fusion.graphs._pieces[size][1]
    assert ("continuation" if size == min(capture.SIZES) else "no-op") in failed(engine)


def test_graphs_that_fail_the_self_checks_are_given_up(monkeypatch):
    def started():
        return runner_of(model_of()).start([])

    assert started().kernels["short calls"] == "CUDA graphs"
    right = PiecewiseGraphs.replay
    monkeypatch.setattr(PiecewiseGraphs, "replay", lambda self, ids, at, call: right(self, ids, 2 * at, call))
    setup = started()
    assert "short calls" not in setup.kernels
    assert all(check.passed for check in setup.gates)


def test_experts_other_linear_layers_and_hooked_models_are_not_captured():
    hooked = model_of()
    hooked.model.layers[0].register_forward_hook(lambda *arguments: None)
    for model in (build("qwen3_5_moe").to(DEVICE), build("lfm2").to(DEVICE), hooked):
        assert BatchedModel(LoadedModel(model)).fusion.graphs is None


def test_a_call_keeps_nothing_of_the_one_before_it():
    engine, ids = BatchedModel(LoadedModel(model_of())), random_ids(9, 1)
    runner = runner_around(engine)
    first, logits = engine.prefill_with_logits(engine.empty(1), [ids])
    with poisoning(runner.engine, 5):
        assert engine.prefill_with_logits(engine.empty(1), [[5] * 100])[1].isnan().all()
    second, logits_again = engine.prefill_with_logits(engine.empty(1), [ids])
    assert runner.differences(first, second)[0].identical
    assert torch.equal(logits, logits_again)


def restoring(prepare):
    def redact(request):
        tokens = request.input_ids[0].tolist()
        request.cache, request.next_position = request.saved, request.span.start
        request.read(tokens[request.span.stop :])

    redact.prepare = prepare
    return redact


def copied(request):
    return copy.deepcopy(request.cache)


def copied_but_for_the_linear_state(request):
    return copy.deepcopy(request.cache, {id(one): one for one in request.linear_state(0).values()})


def audited(function, **settings):
    settings |= {"payloads": ["label"], "n": 2, "distances": [0, 8], "probes": ["twin"]}
    return vestige.audit(model=model_of(), tokenizer=bundled_tokenizer(), redaction=function, **settings).summary


def is_erased(function):
    findings = audited(function, shape="5,3,2").findings
    return findings.gone == findings.intact == "yes"


def test_replay_is_erased_on_graphs():
    assert is_erased("replay")


def test_a_checkpoint_is_erased_on_graphs():
    assert is_erased(restoring(copied))


def test_a_checkpoint_that_shares_its_state_fails_on_the_items():
    summary = audited(restoring(copied_but_for_the_linear_state))
    assert (summary.findings.gone, summary.sweep) == ("no", None)
