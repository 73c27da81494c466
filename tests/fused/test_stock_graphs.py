"""The stock delta rule gives the same bits from a graph, and is left alone where a graph might not."""

import functools
import sys
import threading

import pytest
import replayed_ops
import torch
from tiny import build, bundled_tokenizer, random_ids
from zoo.parts import checkpointed, rewind
from zoo.right import restores_a_checkpoint

import vestige
from vestige.backends.transformers import stock_graphs
from vestige.backends.transformers.cache import new_cache, tensors_of
from vestige.backends.transformers.engine import Engine
from vestige.backends.transformers.model import LoadedModel
from vestige.checks.bits import have_same_bits

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CALLS = [random_ids(count, count) for count in (5, 70, 1, 5, 130, 2)]


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    replayed_ops.install(monkeypatch)
    seen, replay = [], stock_graphs._Captured.__call__
    monkeypatch.setattr(stock_graphs._Captured, "__call__", lambda self, given: seen.append(1) or replay(self, given))
    return seen


def model_of(family="qwen3_5"):
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    return build(family, len(bundled_tokenizer()), num_hidden_layers=4, layer_types=kinds).to(DEVICE)


def prepared(model, replays):
    """Without the replays of its trial."""
    loaded = Engine(LoadedModel(model)).loaded
    replays.clear()
    return loaded


def findings_of(redaction, dtype=torch.float32):
    settings = {"payloads": ["label"], "n": 1, "distances": [0], "probes": ["twin"], "shape": "5,3,4"}
    model = model_of().to(dtype)
    return vestige.audit(model=model, tokenizer=bundled_tokenizer(), redaction=redaction, **settings).summary.findings


def after_calls(loaded):
    cache, start, found = new_cache(loaded.model), 0, []
    for ids in CALLS:
        found += [loaded.feed(ids, start, cache), *(tensor.clone() for tensor in tensors_of(cache).values())]
        start += len(ids)
    return found


def gives_stock_bits(loaded):
    return have_same_bits(zip(after_calls(loaded), after_calls(LoadedModel(loaded.model)), strict=True))


def names_of(model):
    return sys.modules[type(model).__module__]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_every_layer_gets_the_stock_bits(family, dtype, replays):
    model = model_of(family).to(dtype)
    function = names_of(model).torch_chunk_gated_delta_rule
    assert gives_stock_bits(prepared(model, replays))
    assert len(replays) == 3 * sum(len(ids) > 1 for ids in CALLS)
    assert names_of(model).torch_chunk_gated_delta_rule is function


def test_a_result_outlives_the_next_replay():
    """A user's cache may keep the tensor that it is handed."""
    loaded = Engine(LoadedModel(model_of())).loaded
    inputs = [[*torch.rand(3, 1, 5, 2, 16, device=DEVICE), *-torch.rand(2, 1, 5, 2, device=DEVICE)] for _ in range(3)]

    def states():
        function = names_of(loaded.model).torch_chunk_gated_delta_rule
        return [function(*given, output_final_state=True)[1] for given in inputs]

    expected = states()
    with loaded.stock_calls():
        assert have_same_bits(zip(states(), expected, strict=True))


@pytest.mark.parametrize("fault", ["stale input", "out of memory"])
def test_a_graph_that_fails_is_not_used(fault, monkeypatch):
    def faulty(self, given):
        tries.append(fault)
        if fault == "out of memory":
            raise torch.OutOfMemoryError
        return replay(self, [given[0], self.inputs[1], *given[2:]])

    loaded, replay, tries = Engine(LoadedModel(model_of())).loaded, stock_graphs._Captured.__call__, []
    monkeypatch.setattr(stock_graphs._Captured, "__call__", faulty)
    assert gives_stock_bits(loaded)
    assert tries == [fault]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_graph_that_loses_the_state_of_later_layers_hides_no_leak(dtype, monkeypatch):
    """A span that never reached the state would look erased."""

    def forgetful(self, given):
        output, state = replay(self, given)
        is_first, self.has_run = not hasattr(self, "has_run"), True
        return output, state if is_first or state is None else torch.zeros_like(state)

    @checkpointed
    def leaks_short_spans(request):
        leaked = request.linear_state(2)["recurrent"].clone()
        restores_a_checkpoint(request)
        if len(request.span) < 4:
            request.linear_state(2)["recurrent"].copy_(leaked)

    replay = stock_graphs._Captured.__call__
    monkeypatch.setattr(stock_graphs._Captured, "__call__", forgetful)
    assert findings_of(leaks_short_spans, dtype).gone == "no"


def test_a_tensor_inside_another_argument_gets_no_graph(replays):
    loaded = prepared(model_of(), replays)
    given = [*torch.rand(3, 1, 5, 2, 16, device=DEVICE), *-torch.rand(2, 1, 5, 2, device=DEVICE)]
    with loaded.stock_calls():
        names_of(loaded.model).torch_chunk_gated_delta_rule(*given, extra=(given[0],))
    assert replays == []


def test_a_users_patch_runs_in_every_layer(monkeypatch, replays):
    loaded, calls = prepared(model_of(), replays), []
    function = names_of(loaded.model).torch_chunk_gated_delta_rule

    @functools.wraps(function)
    def counted(*args, **kwargs):
        calls.append(1)
        return function(*args, **kwargs)

    monkeypatch.setattr(names_of(loaded.model), "torch_chunk_gated_delta_rule", counted)
    loaded.feed(CALLS[0], 0, new_cache(loaded.model))
    assert (len(calls), replays) == (3, [])


def test_another_thread_shares_no_graph(replays):
    loaded, found = prepared(model_of(), replays), []
    thread = threading.Thread(target=lambda: found.extend(after_calls(LoadedModel(loaded.model))))
    with loaded.stock_calls():
        thread.start()
        thread.join()
    assert found
    assert replays == []


@checkpointed
def restore_and_read_the_spans_end(request):
    rewind(request)
    request.read(request.input_ids[0, request.span.stop - 1 :])


@pytest.mark.parametrize(
    ("redaction", "gone"), [("replay", "yes"), (restores_a_checkpoint, "yes"), (restore_and_read_the_spans_end, "no")]
)
def test_findings_stay_as_they_are(redaction, gone, replays):
    findings = findings_of(redaction)
    assert len(replays) > 3  # The trial has one in each linear layer.
    assert (findings.gone, findings.intact == "yes") == (gone, gone == "yes")
