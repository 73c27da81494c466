"""The gated delta rule as Triton kernels that read and update the state where it lies.

Nothing is autotuned, and no kernel is specialised on a batch size or a length, so each compiles once for a model.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vestige.backends.transformers.kernels import torch_ops
from vestige.backends.transformers.kernels.delta import DeltaLayer, DeltaState

_TAPS = 4
_CONV_TOKENS, _CONV_CHANNELS = 16, 128
_TABLE_WARPS = 1
_CHUNK_WARPS, _CHUNK_VALUES, _CHUNK_STAGES = 4, 64, 2
_STEP_WARPS, _STEP_VALUES, _STEP_CHANNELS = 4, 64, 256
# A chunk's table, for one head, begins with the inverse of its triangular system. Its other parts, and its size:
_ATTENTION, _KEYS_FROM_START, _QUERIES_FROM_START, _KEYS_TO_END, _WHOLE_DECAY, _TABLE = map(
    tl.constexpr, (256, 512, 528, 544, 560, 576)
)


def fits(layer: DeltaLayer) -> bool:
    sizes_fit = all(size in (16, 32, 64, 128) for size in (layer.key_size, layer.value_size))
    return sizes_fit and layer.conv_weight.shape[1] == _TAPS and layer.conv_weight.is_contiguous()


@triton.jit
def _inputs_at(
    mixed: tl.tensor, last: tl.tensor, token: tl.tensor, live: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """A token before the call's first is among the last inputs."""
    new = tl.load(mixed + token * CHANNELS, live & (token >= 0), 0.0)
    return tl.where(token >= 0, new, tl.load(last + 4 + token, live & (token < 0), 0.0).to(new.dtype))


@triton.jit(do_not_specialize=["index", "lengths", "tokens", "writes"])
def _convolve(
    mixed: tl.tensor,
    weight: tl.tensor,
    last_inputs: tl.tensor,
    output: tl.tensor,
    index: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    writes: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    sequence, block = tl.program_id(0).to(tl.int64), tl.program_id(2)
    channel = (tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    token = (block * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    length, has_channel = tl.load(lengths + sequence), channel < CHANNELS
    own = sequence * tokens * CHANNELS + channel
    last = last_inputs + (tl.load(index + sequence) * CHANNELS + channel) * 4

    live = (token < length) & has_channel
    total = tl.zeros((BLOCK_TOKENS, BLOCK_CHANNELS), tl.float32)
    for tap in tl.static_range(4):
        inputs = _inputs_at(mixed + own, last, token + tap - 3, live, CHANNELS)
        total += inputs.to(tl.float32) * tl.load(weight + channel * 4 + tap, has_channel, 0.0).to(tl.float32)
    tl.store(output + own + token * CHANNELS, total * tl.sigmoid(total), live)

    # Only the first block reads the last inputs, so only it may overwrite them.
    if (writes != 0) & (block == 0):
        taps = tl.arange(0, 4)[:, None]
        kept = _inputs_at(mixed + own, last, length - 4 + taps, has_channel, CHANNELS)
        tl.debug_barrier()
        tl.store(last + taps, kept, has_channel)


@triton.jit
def _log_decay(decay: tl.tensor, log_rate: tl.tensor, time_bias: tl.tensor) -> tl.tensor:
    time = decay.to(tl.float32) + tl.load(time_bias).to(tl.float32)
    return -tl.exp(tl.load(log_rate).to(tl.float32)) * tl.where(time > 20, time, tl.log(1 + tl.exp(time)))


@triton.jit(do_not_specialize=["lengths", "tokens"])
def _within_chunks(
    activated: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    log_rate: tl.tensor,
    time_bias: tl.tensor,
    tables: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """What sixteen tokens do to each other. That needs no state, so all chunks are done at once."""
    chunk, key_head, chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.cdiv(tokens, 16)
    sequence, first, at = chunk // chunks, chunk % chunks * 16, tl.arange(0, 16)
    earlier, later, channels = at[:, None], at[None, :], 2 * KEY_HEADS * KEY + HEADS * VALUE
    live, start = first + at < tl.load(lengths + sequence), sequence * tokens + first
    queries = activated + start * channels + key_head * KEY + (earlier * channels + tl.arange(0, KEY)[None, :])
    query, key = tl.load(queries, live[:, None], 0.0), tl.load(queries + KEY_HEADS * KEY, live[:, None], 0.0)
    # Queries and keys are normalised after the products, which spares them a rounding.
    query_scale = tl.rsqrt((tl.sum(query.to(tl.float32) * query.to(tl.float32), 1) + 1e-6) * KEY)
    key_scale = tl.rsqrt(tl.sum(key.to(tl.float32) * key.to(tl.float32), 1) + 1e-6)
    with_keys = tl.dot(key, tl.trans(key), input_precision=PRECISION) * key_scale[:, None] * key_scale[None, :]
    with_queries = tl.dot(key, tl.trans(query), input_precision=PRECISION) * key_scale[:, None] * query_scale[None, :]

    for head in range(key_head * (HEADS // KEY_HEADS), (key_head + 1) * (HEADS // KEY_HEADS)):
        by_head = (start + at) * HEADS + head
        steps = tl.where(live, _log_decay(tl.load(decay + by_head, live, 0.0), log_rate + head, time_bias + head), 0.0)
        beta = tl.where(live, tl.sigmoid(tl.load(strength + by_head, live, 0.0).to(tl.float32)), 0.0)
        total = tl.cumsum(steps, 0)
        between = tl.exp(tl.minimum(total[None, :] - total[:, None], 0.0))

        # Each token's write corrects for the earlier ones: a triangular system, inverted in blocks that double.
        overlap = tl.where(earlier < later, -with_keys * between * beta[None, :], 0.0)
        inverse = tl.where(earlier == later, 1.0, tl.where((earlier ^ later) == 1, overlap, 0.0))
        for level in tl.static_range(1, 4):
            corner = tl.where((earlier ^ later) >> level == 1, overlap, 0.0)
            inverse += tl.dot(tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION)

        table, square, whole = tables + (chunk * HEADS + head) * _TABLE, earlier * 16 + later, tl.sum(steps, 0)
        tl.store(table + square, inverse * beta[:, None])
        tl.store(table + _ATTENTION + square, tl.where(earlier <= later, with_queries * between, 0.0))
        tl.store(table + _KEYS_FROM_START + at, tl.exp(total) * key_scale)
        tl.store(table + _QUERIES_FROM_START + at, tl.exp(total) * query_scale)
        tl.store(table + _KEYS_TO_END + at, tl.exp(whole - total) * key_scale)
        tl.store(table + _WHOLE_DECAY, tl.exp(whole))


@triton.jit(do_not_specialize=["index", "lengths", "tokens", "writes"])
def _across_chunks(
    activated: tl.tensor,
    tables: tl.tensor,
    recurrent: tl.tensor,
    output: tl.tensor,
    index: tl.tensor,
    lengths: tl.tensor,
    tokens: tl.tensor,
    writes: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Carries the state from chunk to chunk. Branches of one context are neighbours in the grid, and find it in L2.

    The state is held as [values, keys], so that each warp keeps its own rows in registers.
    """
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    keys, values = tl.arange(0, KEY)[None, :], (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK))[:, None]
    key_head, at, channels = head // (HEADS // KEY_HEADS), tl.arange(0, 16), 2 * KEY_HEADS * KEY + HEADS * VALUE
    earlier, later = at[:, None], at[None, :]
    held = recurrent + (tl.load(index + sequence) * HEADS + head) * KEY * VALUE
    memory, length = tl.load(held + keys * VALUE + values).to(tl.float32), tl.load(lengths + sequence).to(tl.int32)

    for chunk in range(tl.cdiv(length, 16)):
        live, start = chunk * 16 + at < length, sequence * tokens + chunk * 16
        inputs, table = activated + start * channels, tables + (sequence * tl.cdiv(tokens, 16) + chunk) * HEADS * _TABLE
        table, square = table + head * _TABLE, earlier * 16 + later
        query = tl.load(inputs + key_head * KEY + (earlier * channels + keys), live[:, None], 0.0)
        key = tl.load(inputs + (KEY_HEADS + key_head) * KEY + (earlier * channels + keys), live[:, None], 0.0)
        value = tl.load(inputs + 2 * KEY_HEADS * KEY + head * VALUE + (later * channels + values), live[None, :], 0.0)

        rounded = memory.to(key.dtype)
        known = tl.dot(rounded, tl.trans(key), input_precision=PRECISION) * tl.load(table + _KEYS_FROM_START + later)
        written = tl.dot(value.to(tl.float32) - known, tl.load(table + square), input_precision=PRECISION)
        read = tl.dot(rounded, tl.trans(query), input_precision=PRECISION)
        read *= tl.load(table + _QUERIES_FROM_START + later)
        read = tl.dot(written, tl.load(table + _ATTENTION + square), read, input_precision=PRECISION)
        tl.store(output + (start * HEADS + head) * VALUE + (later * HEADS * VALUE + values), read, live[None, :])
        to_end = (written * tl.load(table + _KEYS_TO_END + later)).to(key.dtype)
        memory = tl.dot(to_end, key, memory * tl.load(table + _WHOLE_DECAY), input_precision=PRECISION)
    if writes != 0:
        tl.store(held + keys * VALUE + values, memory)


@triton.jit(do_not_specialize=["index", "writes"])
def _one_token(
    activated: tl.tensor,
    decay: tl.tensor,
    strength: tl.tensor,
    log_rate: tl.tensor,
    time_bias: tl.tensor,
    recurrent: tl.tensor,
    output: tl.tensor,
    index: tl.tensor,
    writes: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A decode step: one pass over the state, at the speed of memory."""
    parts = VALUE // BLOCK
    sequence, head = tl.program_id(1).to(tl.int64), tl.program_id(0) // parts
    keys, values = tl.arange(0, KEY), tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    held = recurrent + ((tl.load(index + sequence) * HEADS + head) * KEY + keys[:, None]) * VALUE + values[None, :]
    memory = tl.load(held).to(tl.float32)

    row, key_head = activated + sequence * (2 * KEY_HEADS * KEY + HEADS * VALUE), head // (HEADS // KEY_HEADS)
    query = tl.load(row + key_head * KEY + keys).to(tl.float32)
    key = tl.load(row + (KEY_HEADS + key_head) * KEY + keys).to(tl.float32)
    value = tl.load(row + 2 * KEY_HEADS * KEY + head * VALUE + values).to(tl.float32)
    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)

    memory *= tl.exp(_log_decay(tl.load(decay + sequence * HEADS + head), log_rate + head, time_bias + head))
    beta = tl.sigmoid(tl.load(strength + sequence * HEADS + head).to(tl.float32))
    memory += key[:, None] * (beta * (value - tl.sum(key[:, None] * memory, 0)))[None, :]
    tl.store(output + (sequence * HEADS + head) * VALUE + values, tl.sum(query[:, None] * memory, 0))
    if writes != 0:
        tl.store(held, memory)


def gated_delta(mixed: Tensor, decay: Tensor, strength: Tensor, layer: DeltaLayer, state: DeltaState) -> Tensor:
    """As `plain_gated_delta`."""
    if not (state.conv.is_contiguous() and state.recurrent.is_contiguous()):
        return torch_ops.gated_delta(mixed, decay, strength, layer, state)
    (batch, tokens, channels), heads, writes = mixed.shape, layer.value_heads, int(state.sequences.writes)
    index, lengths = state.sequences.on(mixed.device, batch, tokens)
    mixed, activated = mixed.contiguous(), mixed.new_empty(mixed.shape)
    tile = (1, _STEP_CHANNELS) if tokens == 1 else (_CONV_TOKENS, _CONV_CHANNELS)
    _convolve[batch, math.ceil(channels / tile[1]), math.ceil(tokens / tile[0])](
        mixed, layer.conv_weight, state.conv, activated, index, lengths, tokens, writes, channels, *tile
    )

    new = mixed.new_empty if state.sequences.lengths is None else mixed.new_zeros
    output = new(batch, tokens, heads, layer.value_size)
    tensors = (activated, decay.contiguous(), strength.contiguous(), layer.log_rate, layer.time_bias)
    sizes = (layer.key_heads, heads, layer.key_size, layer.value_size)
    if tokens == 1:
        block = min(_STEP_VALUES, layer.value_size)
        _one_token[heads * layer.value_size // block, batch](
            *tensors, state.recurrent, output, index, writes, *sizes, block, num_warps=_STEP_WARPS
        )
    else:
        block, precision = min(_CHUNK_VALUES, layer.value_size), "ieee" if mixed.dtype == torch.float32 else "tf32"
        tables = mixed.new_empty(batch * math.ceil(tokens / 16), heads, _TABLE.value, dtype=torch.float32)
        _within_chunks[len(tables), layer.key_heads](
            *tensors, tables, lengths, tokens, *sizes, precision, num_warps=_TABLE_WARPS, num_stages=1
        )
        _across_chunks[batch, heads, layer.value_size // block](
            *(activated, tables, state.recurrent, output, index, lengths, tokens, writes, *sizes, precision, block),
            num_warps=_CHUNK_WARPS,
            num_stages=_CHUNK_STAGES,
        )
    return output
