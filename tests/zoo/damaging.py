"""Redactions that remove the span, and damage what should have stayed, on a hybrid model."""

import torch

from zoo.parts import afresh, checkpointed, chunks, cut_kv, forward, kept, linear_copy, restore_linear, rewind, split


@checkpointed
def forgets_to_replay(request):
    rewind(request)


@checkpointed
def skips_the_first_token_after_the_span(request):
    request.read(rewind(request)[1:])


@checkpointed
def replays_at_most_2048_tokens(request):
    request.read(rewind(request)[:2048])


@checkpointed
def drops_a_last_chunk_of_one_token(request):
    runs = chunks(rewind(request), 256)
    for run in runs[:-1] if len(runs) > 1 and len(runs[-1]) == 1 else runs:
        request.read(run)


@checkpointed
def overlaps_its_chunks(request):
    after = rewind(request)
    for at in range(0, len(after), 128):
        request.read(after[max(0, at - 1) : at + 128])


@checkpointed
def replays_chunks_in_the_wrong_order(request):
    for run in reversed(chunks(rewind(request), 512)):
        request.read(run)


@checkpointed
def restarts_positions_in_each_chunk(request):
    after, start = rewind(request), request.span.start
    for run in chunks(after, 64):
        forward(request, request.cache, run, start)
    request.next_position = start + len(after)


@checkpointed
def reads_the_last_prefix_token_again(request):
    """As an engine does after a full cache hit. Linear state then takes that token twice."""
    before, after = split(request)[0], rewind(request)
    cut_kv(request, len(before) - 1)
    request.next_position -= 1
    request.read(before[-1:] + after)


def repeats_a_token_at_a_block_boundary(request):
    """One token that is read twice must not pass for a placeholder."""
    before, _, after = split(request)
    afresh(request, before + (before[-1:] if len(before) % 64 == 0 else []) + after)


def reads_the_tail_twice(request):
    before, _, after = split(request)
    afresh(request, before + after + after)


def rounds_the_span_outwards_to_blocks(request):
    ids, span = request.input_ids[0].tolist(), request.span
    afresh(request, ids[: max(1, span.start // 16 * 16)] + ids[span.stop :])


def drops_the_first_token(request):
    before, _, after = split(request)
    afresh(request, before[1:] + after)


def drops_special_tokens_after_the_span(request):
    before, _, after = split(request)
    afresh(request, before + [token for token in after if token > 2])


def truncates_the_context_to_1024_tokens(request):
    before, _, after = split(request)
    afresh(request, (before + after)[-1024:])


def leaves_next_position_as_it_was(request):
    before, _, after = split(request)
    return forward(request, None, before + after, 0)


@checkpointed
def sets_positions_5_too_low(request):
    request.read(rewind(request))
    request.next_position = max(0, request.next_position - 5)


@checkpointed
def replays_at_the_old_positions_and_closes_up_after(request):
    after = rewind(request)
    request.next_position = request.span.stop
    request.read(after)
    request.next_position -= len(request.span)


def cuts_the_kv_cache_and_blanks_the_linear_state(request):
    cut_kv(request, request.span.start)
    for layer in request.linear_layers:
        for tensor in request.linear_state(layer).values():
            tensor.zero_()
    request.next_position = request.span.start
    request.read(split(request)[2])


def restores_the_linear_state_of_the_block_before(request):
    before, _, after = split(request)
    afresh(request, before[: len(before) // 64 * 64 or None])
    early = linear_copy(request)
    afresh(request, before)
    restore_linear(request, early)
    request.read(after)


@checkpointed
def blanks_the_conv_state(request):
    after = rewind(request)
    for layer in request.linear_layers:
        request.linear_state(layer)["conv"].zero_()
    request.read(after)


@checkpointed
def swaps_two_layers_states(request):
    after, states = rewind(request), linear_copy(request)
    restore_linear(request, dict(zip(states, reversed(states.values()), strict=True)), ["recurrent"])
    request.read(after)


@checkpointed
def swaps_keys_and_values_in_the_last_layer(request):
    request.read(rewind(request))
    layer = request.attention_layers[-1]
    request.set_kv(layer, *reversed(request.kv(layer)))


@checkpointed
def loses_one_entry_in_one_layer(request):
    request.read(rewind(request))
    layer = request.attention_layers[-1]
    if request.next_position > 1000:
        request.set_kv(layer, *(torch.cat([one[:, :, :500], one[:, :, 501:]], 2) for one in request.kv(layer)))


@checkpointed
def zeroes_one_entry_of_a_long_context(request):
    request.read(rewind(request))
    for layer in request.attention_layers:
        request.kv(layer)[1][:, :, 700:701] = 0


@checkpointed
def stores_its_checkpoint_in_4_bits(request):
    after = rewind(request)
    for layer in request.attention_layers if request.span.start else ():
        for tensor in request.kv(layer):
            scale = tensor.abs().max() / 7
            tensor.copy_((tensor / scale).round() * scale)
    request.read(after)


def wipes_everything(request):
    afresh(request)


def removes_what_lies_between_spans(request):
    afresh(request, kept(request, [range(request.spans[0].start, request.spans[-1].stop)]))


@checkpointed
def subtracts_earlier_spans_again(request):
    removed = getattr(request.cache, "removed", 0)
    request.read(rewind(request))
    request.next_position -= removed
    request.cache.removed = removed + len(request.span)
