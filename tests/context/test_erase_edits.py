"""Handles, ranges, replies, receipts, checkpoints and bad input."""

import dataclasses
from itertools import pairwise

import pytest
import torch
from erasing import assert_matches_stock, bits, buffers, context_of, is_wiped
from tiny import build, bundled, bundled_tokenizer, random_ids, tiny

from vestige import Context, VestigeError
from vestige.backends.transformers.model.cache import cache_keyword, tensors_of

PREFIX, SECRET, OTHER, SUFFIX = (random_ids(count, seed) for seed, count in enumerate((9, 4, 7, 5)))


@pytest.fixture
def model():
    return tiny("qwen3_5")


def with_reply(model, secret=SECRET, **sampling):
    context, (_, span, _) = context_of(model, PREFIX, secret, SUFFIX, private=[1])
    return context, span, context.generate(6, **sampling)


def test_several_targets_are_erased_in_one_replay_and_handles_follow(model):
    context, (first, secret, middle, other, last) = context_of(
        model, PREFIX, SECRET, SUFFIX, OTHER, [5, 6], private=[1, 3]
    )
    receipt = context.erase((handle for handle in (other, secret)), range(10, 12))
    assert receipt.erased == (range(18, 25), range(9, 13), range(10, 12))
    assert (receipt.checkpoint, receipt.tokens_replayed) == (9, 7)
    assert context.handles == [first, middle, last]
    assert last.span == range(14, 16)
    assert bits(context) == bits(context_of(model, PREFIX, SUFFIX, [5, 6])[0])
    with pytest.raises(VestigeError, match="it was erased"):
        context.erase(secret)


@pytest.mark.parametrize("new", [OTHER, []])
def test_a_replaced_handle_names_the_new_content_and_can_be_replaced_again(model, new):
    context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, private=[1])
    context.replace(span, new)
    assert span.span == range(9, 9 + len(new))
    assert bits(context) == bits(context_of(model, PREFIX, new, SUFFIX)[0])
    assert context.replace(span, [4]).checkpoint == 9
    assert context.ids == [*PREFIX, 4, *SUFFIX]


def test_a_context_with_everything_erased_is_a_new_one(model):
    context, handles = context_of(model, PREFIX, SECRET, private=[1])
    context.erase(handles)
    assert (len(context), context.handles, context.checkpoints) == (0, [], [])
    with pytest.raises(VestigeError, match="empty"):
        _ = context.logits
    context.append(SUFFIX)
    assert bits(context) == bits(context_of(model, SUFFIX)[0])


@pytest.mark.parametrize("secret", [SECRET, []])
def test_later_replies_are_dropped_by_default_and_earlier_ones_stay(model, secret):
    context, _ = context_of(model, PREFIX)
    early = context.generate(3)
    span = context.append(secret)
    late = context.generate(3)
    tokens = context._segments[-1].tokens
    context.append(SUFFIX)
    receipt = context.erase(span)
    assert (receipt.replies, receipt.replies_touched) == ("drop", (late,))
    assert early in context.handles and late not in context.handles
    assert len(tokens) == 3 and not tokens.any()
    fresh, _ = context_of(model, PREFIX)
    fresh.generate(3)
    fresh.append(SUFFIX)
    assert bits(context) == bits(fresh)


def test_a_kept_reply_stays_and_is_still_a_reply_to_the_next_erase(model):
    context, span, reply = with_reply(model)
    written = context.ids[reply.span.start :]
    assert context.erase(span, replies="keep").replies_touched == (reply,)
    assert_matches_stock(context, model, PREFIX + SUFFIX + written)
    assert context.erase(range(1)).replies_touched == (reply,)
    assert context.ids == PREFIX[1:] + SUFFIX


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_p": 0.9, "seed": 3}])
def test_a_regenerated_reply_is_the_one_a_fresh_context_writes(model, sampling):
    fresh, _ = context_of(model, PREFIX, SUFFIX)
    fresh.generate(6, **sampling)
    for secret in (SECRET, OTHER):
        context, span, reply = with_reply(model, secret, **sampling)
        assert context.ids[reply.span.start :] != fresh.ids[14:]
        context.erase(span, replies="regenerate")
        assert bits(context) == bits(fresh)
        assert reply.span == range(14, len(fresh))


def test_a_reply_that_the_span_made_empty_is_regenerated_too():
    model = build("qwen3_5")
    fresh, _ = context_of(model, PREFIX)
    context, (_, span) = context_of(model, PREFIX, SECRET)
    model.generation_config.eos_token_id = int(context.logits.argmax())
    reply = context.generate(4)
    assert not reply.span and fresh.generate(4).span
    assert context.erase(span, replies="regenerate").replies_touched == (reply,)
    assert bits(context) == bits(fresh)


def test_an_empty_piece_inside_an_erased_range_goes_with_it(model):
    context, (first, _, _, _, last) = context_of(model, PREFIX, SECRET, [], OTHER, [])
    context.erase(range(9, 20))
    assert context.handles == [first, last]


def test_scoring_overwrites_its_copy_of_the_state(model):
    context, _ = context_of(model, PREFIX, SECRET)
    forks = []

    def note(module, arguments, keywords, output):
        forks.extend(tensors_of(keywords[cache_keyword(model)]).values())

    with model.register_forward_hook(note, with_kwargs=True):
        context.score(SUFFIX)
    assert forks and all(map(is_wiped, forks))


@pytest.mark.parametrize(("replies", "rest"), [("drop", 0), ("regenerate", 0), ("keep", 2)])
def test_a_range_cut_out_of_a_reply_is_never_written_again(model, replies, rest):
    context, span, reply = with_reply(model)
    ids, start = context.ids, reply.span.start
    assert len(reply.span) == 6
    assert context.erase(range(start + 2, start + 4), replies=replies).replies_touched == (reply,)
    assert_matches_stock(context, model, ids[: start + 2] + ids[len(ids) - rest :])
    context.erase(span, replies="regenerate")
    assert context.ids == PREFIX + SUFFIX


def test_the_callers_text_inside_a_reply_outlives_the_reply(model):
    context, span, reply = with_reply(model)
    context.replace(reply.span[2:4], [7], replies="keep")
    context.erase(span)
    assert_matches_stock(context, model, [*PREFIX, *SUFFIX, 7])


def test_sampling_follows_the_seed_the_temperature_and_the_nucleus(model):
    def written(**sampling):
        context, _ = context_of(model, PREFIX)
        context.generate(6, **sampling)
        return context.ids

    assert written(temperature=2, seed=1) == written(temperature=2, seed=1) != written(temperature=2, seed=2)
    assert written(temperature=2) != written(temperature=2)
    assert written(temperature=2, top_p=1e-6) == written(temperature=1e-30) == written()


def test_a_receipt_is_the_same_whatever_the_secret():
    receipts = []
    for pin in ("4821", "9035"):
        context = Context(bundled("reference"), bundled_tokenizer())
        context.append("Notes:")
        span = context.append(f" The PIN is {pin}.", private=True)
        context.append(" More notes.")
        receipts.append(dataclasses.asdict(context.erase(span)))
        assert receipts[-1].pop("seconds") > 0
        assert context.text == "Notes: More notes."
    assert receipts[0] == receipts[1]


def test_copying_a_receipt_does_not_copy_the_context(model):
    context, span, reply = with_reply(model)
    (copied,) = dataclasses.asdict(context.erase(span, replies="keep"))["replies_touched"]
    context.erase(range(2), replies="keep")
    assert copied.span == reply.span


def test_checkpoints_thin_out_towards_the_start_and_one_before_a_private_span_goes_last():
    model = tiny("lfm2")
    sample, _ = context_of(model, PREFIX, SECRET, private=[1])
    one = sum(tensor.nbytes for tensor in sample._state.checkpoints[0].held)
    options = {"checkpoint_interval": 8, "checkpoint_bytes": 6 * one}
    context, (_, span) = context_of(model, PREFIX, SECRET, private=[1], **options)
    context.append(random_ids(8, 4))
    early = [tensor for kept in context._state.checkpoints for tensor in kept.held]
    context.append(random_ids(400, 5))
    assert len(context.checkpoints) == 6 and context.checkpoints[0] == 9
    gaps = [b - a for a, b in pairwise([*context.checkpoints, len(context)])]
    assert gaps[-1] <= 8 and max(gaps) <= len(context) / 2
    thinned = [tensor for tensor in early if not any(tensor is kept for kept in buffers(context))]
    assert thinned and all(map(is_wiped, thinned))
    context.erase(span)
    assert 9 not in context.checkpoints, "the checkpoint of an erased span keeps its rank"


def test_an_erase_reads_only_what_follows_the_checkpoint(model):
    context, _ = context_of(model, random_ids(40, 0) + SECRET, SUFFIX, checkpoint_interval=16)
    calls = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: calls.append(ids[0].numel())):
        receipt = context.erase(range(40, 44))
    assert (receipt.checkpoint, receipt.tokens_replayed, calls) == (32, 13, [8, 5])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_checkpoints_of_a_cuda_context_can_sit_in_host_memory():
    model = build("qwen3_5").cuda()
    context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, private=[1], checkpoint_device="cpu")
    assert all(tensor.is_cpu for tensor in context._state.checkpoints[0].held)
    assert context.erase(span).checkpoint == 9
    assert torch.equal(context.logits, context_of(model, PREFIX, SUFFIX)[0].logits)


def test_bfloat16_is_bit_identical_too():
    model = build("qwen3_5").bfloat16()
    context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, private=[1])
    context.save("half.safetensors")
    context = Context.load("half.safetensors", model)
    context.erase(span)
    assert bits(context) == bits(context_of(model, PREFIX, SUFFIX)[0])


def test_it_works_in_and_out_of_inference_mode():
    model = build("qwen3_5")
    with torch.inference_mode():
        context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, private=[1])
        context.score(OTHER)
        context.save("context.safetensors")
        context = Context.load("context.safetensors", model)
        context.replace(span, OTHER)
    context.erase(span)
    assert bits(context) == bits(context_of(model, PREFIX, SUFFIX)[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["qwen3_5", "mamba2", "llama"])
def test_a_cache_that_other_code_ran_on_is_overwritten_and_read_again(family, mode):
    model = tiny(family)
    context, (_, span, _) = context_of(model, PREFIX, SECRET, SUFFIX, private=[1])
    held = buffers(context)
    with mode():
        context._engine.extend(context.cache, [5], len(context))
    assert context.erase(span).checkpoint == 0
    assert all(map(is_wiped, held))
    assert bits(context) == bits(context_of(model, PREFIX, SUFFIX)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.append("text"), "no tokenizer"),
        (lambda c: c.append([128]), "outside the model's vocabulary"),
        (lambda c: c.append([1.5]), "one sequence of token ids"),
        (lambda c: c.append(b"abc"), "not bytes"),
        (lambda c: c.append("\udc80"), "not valid Unicode"),
        (lambda c: c.append(torch.ones(2, 2, dtype=torch.long)), "one sequence of token ids"),
        (lambda c: c.append([3], role="user"), "takes text"),
        (lambda c: c.append([3] * 40_000), "more than the model's"),
        (lambda c: c.erase(), "at least one"),
        (lambda c: c.erase(3), "not int"),
        (lambda c: c.erase("secret"), "not str"),
        (lambda c: c.erase(range(2), range(5, 10)), "not a consecutive range"),
        (lambda c: c.erase(range(-1, 2)), "not a consecutive range"),
        (lambda c: c.erase(range(0, 6, 2)), "not a consecutive range"),
        (lambda c: c.erase(range(2), replies="kep"), "Did you mean 'keep'"),
        (lambda c: c.erase(Context(tiny("llama")).append([3])), "another context's"),
        (lambda c: c.replace(range(2, 2), [3]), "nothing to replace"),
        (lambda c: c.replace(range(2), [999]), "vocabulary"),
        (lambda c: c.generate(0), "max_new_tokens"),
        (lambda c: c.generate(temperature=float("nan")), "temperature"),
        (lambda c: c.generate(top_p=0), "top_p"),
        (lambda c: c.generate(seed=2**64), "seed"),
        (lambda c: Context(tiny("llama")).generate(), "empty"),
        (lambda c: Context(tiny("llama"), checkpoint_interval=0), "checkpoint_interval"),
        (lambda c: Context(tiny("llama"), checkpoint_device="meta"), "cannot keep checkpoints on 'meta'"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(model, call, message):
    context, _ = context_of(model, PREFIX)
    before = bits(context)
    with pytest.raises(VestigeError, match=message):
        call(context)
    assert bits(context) == before
