"""Each fast operation equals its plain reference. Triton's run on a GPU, or in its interpreter if that is on."""

import os
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from tiny import build, random_ids, runner_around, self_checks_of

from vestige.backends.transformers import stock
from vestige.backends.transformers.batched.model import BatchedModel, plan_padded_calls
from vestige.backends.transformers.kernels import fusion, pointwise, torch_ops
from vestige.backends.transformers.kernels.delta import DeltaLayer, DeltaState, Sequences, plain_gated_delta
from vestige.backends.transformers.kernels.entries import Entries, plain_attention
from vestige.backends.transformers.model.loaded import LoadedModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_TRITON = find_spec("triton") and (DEVICE == "cuda" or os.environ.get("TRITON_INTERPRET"))
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs a GPU, or TRITON_INTERPRET=1")


@pytest.fixture(autouse=True)
def interpreter_scalars(monkeypatch):
    """Triton's interpreter takes a loop's bound with `int(array)`, which numpy 2.4 refuses."""
    if HAS_TRITON and DEVICE == "cpu":
        interpreter = import_module("triton.runtime.interpreter")
        patch = interpreter._patch_lang_tensor

        def patched(tensor, scope):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", patched)


def kernels(name):
    return import_module(f"vestige.backends.transformers.kernels.triton_{name}")


def drawn(*shape):
    return torch.randn(shape, device=DEVICE)


def indices(values):
    return None if values is None else torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize("ops", ["torch", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize(
    ("tokens", "index", "lengths", "writes"),
    [
        (1, None, None, True),
        (1, [2, 2], None, False),
        (2, [2, 0], None, True),
        (16, [1, 1, 0], None, False),
        (17, [1, 1], None, False),
        (70, None, [70, 2, 33], True),
    ],
)
def test_the_delta_rule_equals_the_plain_recurrence(ops, tokens, index, lengths, writes):
    torch.manual_seed(tokens)
    layer = DeltaLayer(drawn(128, 4), drawn(2) - 2, drawn(2), 1, 2, 32, 32)
    batch, before = len(index or range(3)), (drawn(3, 128, 4), drawn(3, 2, 32, 32))
    inputs = drawn(batch, tokens, 128), drawn(batch, tokens, 2), drawn(batch, tokens, 2)
    fast = (torch_ops if ops == "torch" else kernels("delta")).gated_delta
    results = []
    for run in (fast, plain_gated_delta):
        state = DeltaState(*(one.clone() for one in before), Sequences(indices(index), indices(lengths), writes))
        output = run(*inputs, layer, state)
        real = [own[:length] for own, length in zip(output, lengths or [tokens] * batch, strict=True)]
        results.append([*real, state.conv, state.recurrent])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert torch.equal(results[0][-1], before[1]) != writes

    unread = DeltaState(*(one.clone() for one in before), state.sequences, needs_output=False)
    fast(*inputs, layer, unread)
    assert all(map(torch.equal, (unread.conv, unread.recurrent), results[0][-2:]))


@needs_triton
@pytest.mark.parametrize(("tokens", "is_branch"), [(1, False), (45, False), (1, True), (15, True), (45, True)])
@pytest.mark.parametrize(
    ("width", "window", "shortest_split"), [(90, 60, 1024), (90, 60, 22), (230, 150, 1024), (230, 999, 99)]
)
def test_attention_equals_the_plain_one(tokens, is_branch, width, window, shortest_split, monkeypatch):
    monkeypatch.setattr(kernels("attention"), "SHORTEST_SPLIT", shortest_split)
    torch.manual_seed(tokens)
    later, index = 0 if is_branch else 7, indices([2, 0])
    positions = torch.arange(width, device=DEVICE).repeat(3, 1)
    positions[:, width - later :] = positions[0, 3] = 2**40
    until = positions + window
    until[2, 10:20] = 20
    past = Entries(drawn(3, 2, width, 16), drawn(3, 2, width, 16), positions, until)
    at = (width if is_branch else width - later - tokens) + torch.arange(tokens, device=DEVICE).repeat(2, 1)
    own = Entries(drawn(2, 2, tokens, 16), drawn(2, 2, tokens, 16), at, at + window) if is_branch else None
    arguments = (drawn(2, 6, tokens, 16), at, past, index, own, 0.3)
    found = kernels("attention").attention(*arguments, later)
    torch.testing.assert_close(found, plain_attention(*arguments), atol=1e-4, rtol=1e-4)


@needs_triton
def test_norms_and_swiglu_equal_the_plain_ones():
    hidden, gate, weight = drawn(3, 5, 96)[..., :48], drawn(3, 5, 48), drawn(48)
    for arguments in ((hidden, weight, 1.0, 1e-6), (hidden, weight, 0.0, 1e-5, gate)):
        torch.testing.assert_close(kernels("pointwise").rms_norm(*arguments), pointwise.rms_norm(*arguments))
    torch.testing.assert_close(kernels("pointwise").swiglu(gate.clone(), hidden), pointwise.swiglu(gate, hidden))


@pytest.mark.exhaustive
@needs_triton
def test_the_self_checks_pass_on_the_triton_kernels(monkeypatch):
    monkeypatch.setattr(fusion, "runs_triton", lambda device: True)
    sizes = dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 16)
    model = build("qwen3_5", **sizes, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    engine = BatchedModel(LoadedModel(model.to(DEVICE)))
    assert engine.fusion.operations == dict.fromkeys(("gated delta rule", "RMS norm", "SwiGLU", "attention"), "Triton")
    assert [check.name for check in self_checks_of(engine, random_ids(300, 0)).run() if not check.passed] == []


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3_5", {"gated delta rule", "RMS norm", "SwiGLU"}),
        ("qwen3_next", {"gated delta rule", "RMS norm", "SwiGLU"}),
        ("llama", {"RMS norm", "SwiGLU"}),
        ("gemma3", {"RMS norm"}),
    ],
)
def test_operations_are_found_by_what_they_compute(family, expected):
    assert BatchedModel(LoadedModel(build(family))).fusion.operations.keys() == expected


def test_a_wrong_or_broken_kernel_is_not_used(monkeypatch):
    right = torch_ops.gated_delta
    monkeypatch.setattr(torch_ops, "gated_delta", lambda *arguments: right(*arguments).roll(1, 1))
    monkeypatch.setattr(pointwise, "swiglu", lambda gate, up: 1 / 0)
    assert BatchedModel(LoadedModel(build("qwen3_5"))).fusion.operations.keys() == {"RMS norm"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("entries", "until"), [(slice(1024, None), 0), (slice(1280, 1344), 0), (slice(448, 512), 2**40)]
)
def test_attention_that_is_wrong_only_in_long_contexts_is_not_used(entries, until, dtype):
    def wrong(query, at, past, *rest):
        changed = past.until.clone()
        changed[:, entries] = until
        return plain_attention(query, at, past._replace(until=changed), *rest)

    agrees = fusion.Fusion(LoadedModel(build("qwen3_5").to(dtype)))._attention_agrees
    assert agrees(plain_attention, (4, 2, 16))
    assert not agrees(wrong, (4, 2, 16))


def test_a_kernel_that_drops_its_state_fails_the_self_checks(monkeypatch):
    right = torch_ops.gated_delta

    def forgetful(mixed, decay, strength, layer, state):
        state.recurrent.zero_()
        return right(mixed, decay, strength, layer, state)

    monkeypatch.setattr(torch_ops, "gated_delta", forgetful)
    checks = self_checks_of(BatchedModel(LoadedModel(build("qwen3_5"))), random_ids(300, 0)).run()
    assert "continuation" in [check.name for check in checks if not check.passed]


def test_the_model_is_stock_outside_the_engines_calls():
    model, ids = build("qwen3_5"), random_ids(20, 1)
    before = stock.full_forward(model, ids)
    engine = BatchedModel(LoadedModel(model))
    engine.prefill(engine.empty(2), [ids, ids[:9]])
    assert torch.equal(stock.full_forward(model, ids), before)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("last", ["full_attention", "linear_attention"])
def test_a_prefill_that_needs_no_logits_stops_early_with_the_same_state(last):
    model = build("qwen3_5", num_hidden_layers=3, layer_types=["linear_attention", "full_attention", last])
    engine, prompts, finished = BatchedModel(LoadedModel(model)), [random_ids(20, 1), random_ids(9, 2)], []
    model.model.layers[-1].register_forward_hook(lambda *arguments: finished.append(True))
    short = engine.prefill(engine.empty(2), prompts)
    assert not finished
    whole, _ = engine.prefill_with_logits(engine.empty(2), prompts)
    assert finished
    assert all(difference.identical for difference in runner_around(engine).differences(short, whole))


def test_padding_leaves_nothing_in_the_state():
    engine = BatchedModel(LoadedModel(build("qwen3_5")))
    state = engine.prefill(engine.empty(2), [random_ids(20, 1), random_ids(9, 2)])
    alone = engine.prefill(engine.empty(1), [random_ids(9, 2)])
    torch.testing.assert_close(
        *(one.export(-1 % len(one), engine.loaded.layout) for one in (state, alone)), atol=1e-4, rtol=1e-4
    )
    assert not any(kv.keys[1, :, 9:].any() or kv.values[1, :, 9:].any() for kv in state.kv.values())


@pytest.mark.parametrize("lengths", [[30, 31, 38], [0, 5000, 3, 3], [100] * 300 + [101], [1]])
def test_padded_calls_read_every_token_within_their_limits(lengths):
    left = list(lengths)
    for step, contexts in plan_padded_calls(lengths, 2048, 100):
        assert step * len(contexts) <= 2048
        assert sum(max(0, step - left[index]) for index in contexts) <= 100
        assert contexts == [index for index, count in enumerate(left) if count > 0]
        left = [count - step for count in left]
    assert max(left) == 0
