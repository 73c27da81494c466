"""`Context` on every supported family."""

import copy

import pytest
import torch
from erasing import assert_matches_stock, bits, buffers, context_of, is_wiped, stock_logits
from tiny import FAMILIES, random_ids, tiny

from vestige import Context
from vestige.backends.transformers.model.cache import cache_keyword, tensors_of
from vestige.engine.storage import remainder

# The prefix is longer than Gemma's window of 16.
PREFIX, SUFFIX = random_ids(18, 0), random_ids(5, 1)
SECRET, OTHER = random_ids(4, 2), random_ids(4, 3)


@pytest.fixture(params=FAMILIES)
def model(request):
    return tiny(request.param)


def test_an_erase_leaves_the_bits_of_a_context_that_never_held_the_span(model):
    fresh, _ = context_of(model, PREFIX, SUFFIX)
    assert_matches_stock(fresh, model, PREFIX + SUFFIX)
    digests = set()
    for secret in (SECRET, OTHER[:1], random_ids(11, 4)):
        context, (_, span, _) = context_of(model, PREFIX, secret, SUFFIX, private=[1])
        assert (context.logits - fresh.logits).abs().max() > 1e-2
        receipt = context.erase(span)
        assert (receipt.checkpoint, receipt.tokens_replayed) == (len(PREFIX), len(SUFFIX))
        assert bits(context) == bits(fresh)
        digests.add(tuple(remainder(context, [], skip=[context._engine]).digests.items()))
    assert len(digests) == 1, "something that the context still reaches depends on the span"


def test_the_bits_do_not_depend_on_which_checkpoints_a_tight_budget_keeps(model):
    fresh, _ = context_of(model, PREFIX, SUFFIX, checkpoint_interval=6)
    one = max(sum(tensor.nbytes for tensor in kept.held) for kept in fresh._state.checkpoints)
    began = set()
    for budget, secret in ((0, SECRET), (one, SECRET[:1]), (5 * one, random_ids(13, 4))):
        context, (_, span, _) = context_of(
            model, PREFIX, secret, SUFFIX, checkpoint_interval=6, checkpoint_bytes=budget
        )
        assert sum(t.nbytes for kept in context._state.checkpoints for t in kept.held) <= budget
        began.add(context.erase(span).checkpoint)
        assert bits(context) == bits(fresh)
    assert 0 in began and len(began) > 1


def test_a_range_inside_an_append_is_erased_or_replaced(model):
    seen = []
    for secret in (SECRET, OTHER + SECRET):
        context, _ = context_of(model, PREFIX[:7] + secret + SUFFIX, checkpoint_interval=6)
        context.replace(range(7, 7 + len(secret)), [9, 8])
        assert_matches_stock(context, model, [*PREFIX[:7], 9, 8, *SUFFIX])
        context.erase(range(1, 3), range(10, 12))
        assert_matches_stock(context, model, [PREFIX[0], *PREFIX[3:7], 9, 8, SUFFIX[0], *SUFFIX[3:]])
        seen.append(bits(context))
    assert seen[0] == seen[1]


def test_every_buffer_that_read_the_span_is_overwritten(model):
    context, _ = context_of(model, PREFIX)
    span = context.append(SECRET, private=True)
    held = buffers(context)
    context.append(SUFFIX, private=True)
    held += buffers(context)
    innocent = {id(tensor) for tensor in context._state.checkpoints[0].held}
    tokens = context._segments[1].tokens
    assert not any(map(is_wiped, buffers(context)))
    context.erase(span, range(len(PREFIX) + len(SECRET), len(context)))
    assert all(is_wiped(tensor) for tensor in held if id(tensor) not in innocent)
    assert not tokens.any()
    # With nothing to replay, cropped rows would still sit in their old storage.
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in buffers(context))
    assert_matches_stock(context, model, PREFIX)


def test_generating_and_scoring_agree_with_stock_and_a_regenerated_reply_with_a_fresh_one(model):
    fresh, _ = context_of(model, PREFIX)
    fresh.generate(3)
    before = bits(fresh)
    logits = stock_logits(model, fresh.ids + SUFFIX)[len(PREFIX) - 1 : -1]
    assert fresh.ids[len(PREFIX) :] == logits[: -len(SUFFIX)].argmax(-1).tolist()
    expected = logits[-len(SUFFIX) :].log_softmax(-1)[range(len(SUFFIX)), SUFFIX].sum()
    assert fresh.score(SUFFIX) == pytest.approx(float(expected), abs=1e-3)
    assert bits(fresh) == before

    context, (_, span) = context_of(model, PREFIX, SECRET, private=[1])
    context.generate(3)
    context.erase(span, replies="regenerate")
    assert bits(context) == before


def test_stock_code_can_go_on_from_the_cache(model):
    context, (_, span) = context_of(model, PREFIX, SECRET, private=[1])
    context.erase(span)
    cache = copy.deepcopy(context.cache)
    with torch.no_grad():
        positions = torch.tensor([[len(PREFIX)]])
        step = model(input_ids=torch.tensor([[7]]), position_ids=positions, **{cache_keyword(model): cache})
    torch.testing.assert_close(step.logits[0, -1], stock_logits(model, [*PREFIX, 7])[-1], rtol=0, atol=1e-3)


def test_a_checkpoint_holds_only_what_cannot_be_cut_back(model):
    context, _ = context_of(model, PREFIX, SECRET, SUFFIX, private=[1, 2])
    first, second = (
        {s: t.nbytes for s, t in kept.tensors.items() if s.kind != "indexer"} for kept in context._state.checkpoints
    )
    assert first == second, "its size grows with the context"
    assert first.keys() >= {slot for slot in tensors_of(context.cache) if slot.is_linear}


def test_a_failure_inside_the_model_loses_no_kept_text_and_leaves_no_old_state(model):
    def fail(*_):
        raise MemoryError

    context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, private=[1])
    layers = next(module for name, module in model.named_modules() if name.endswith("layers"))
    with layers[2].register_forward_hook(fail):
        with pytest.raises(MemoryError):
            context.erase(span)
        with pytest.raises(MemoryError):
            _ = context.logits
    assert bits(context) == bits(context_of(model, PREFIX, SUFFIX)[0])


def test_a_loaded_context_erases_as_the_saved_one_does(model):
    context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, private=[1])
    context.save("context.safetensors")
    loaded = Context.load("context.safetensors", model)
    assert bits(loaded) == bits(context)
    assert loaded.erase(span).checkpoint == context.erase(span).checkpoint == len(PREFIX)
    assert bits(loaded) == bits(context)


def test_the_fast_kernels_agree_with_stock_and_erase_as_exactly(model, monkeypatch):
    """On a CPU, PyTorch runs the causal bias that stands for flash attention with a mask of its own."""
    flash_calls = []
    monkeypatch.setattr("vestige.backends.transformers.kernels.flash._has_kernel", lambda *_: not flash_calls.append(1))
    context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, fast_kernels=True)
    context.erase(span)
    assert_matches_stock(context, model, PREFIX + SUFFIX)
    assert bits(context) == bits(context_of(model, PREFIX, SUFFIX, fast_kernels=True)[0])
    assert flash_calls or model is not tiny("qwen3_5")
