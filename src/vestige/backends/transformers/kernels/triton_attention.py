"""Flash attention in which visibility comes from positions, so that no mask is built and no KV entry is copied."""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from vestige.backends.transformers.kernels.entries import SHORTEST_SPLIT, Entries

_FEW_ROWS = 16
_BUSY_PROGRAMS = 512
"""A call with fewer programs than this splits its past entries among more, as in flash decoding."""
_ROOMY_SHARED_BYTES = 200 * 1024
_SCANNED = tl.constexpr(1024)
_LN_2 = tl.constexpr(math.log(2))


def fits(size: int) -> bool:
    return size in (16, 32, 64, 128, 256)


@triton.jit
def _narrow(positions: tl.tensor) -> tl.tensor:
    """Each score is compared with two of them, which takes half as long in 32 bits."""
    return tl.minimum(positions, 2**31 - 1).to(tl.int32)


@triton.jit
def _attend_to(
    query: tl.tensor,
    at: tl.tensor,
    total: tl.tensor,
    largest: tl.tensor,
    weights: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    until: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    ALL_VISIBLE: tl.constexpr,
) -> tl.tuple:
    """The running softmax, carried over the entries from `begin` to `end`."""
    for first in range(begin, end, KEYS):
        entry = first + tl.arange(0, KEYS)
        live = tl.full((KEYS,), True, tl.int1) if ALL_VISIBLE else entry < end
        place = entry[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(keys + place, live[:, None], 0.0)), input_precision="ieee") * scale
        if not ALL_VISIBLE:
            start, stop = _narrow(tl.load(positions + entry, live, 0)), _narrow(tl.load(until + entry, live, 0))
            scores = tl.where((start[None, :] <= at) & (at < stop[None, :]), scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        shares, kept = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        block = tl.load(values + place, live[:, None], 0.0)
        total = tl.dot(shares.to(block.dtype), block, total * kept[:, None], input_precision="ieee")
        weights, largest = weights * kept + tl.sum(shares, 1), new_largest
    return total, largest, weights


@triton.jit
def _visible_from(at: tl.tensor, positions: tl.tensor, until: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The entry from which on, up to `end`, every query sees them all."""
    earliest, latest, after = tl.min(at), tl.max(at), tl.zeros((_SCANNED,), tl.int32)
    for first in range(0, end, _SCANNED):
        entry = first + tl.arange(0, _SCANNED)
        start, stop = tl.load(positions + entry, entry < end, 0), tl.load(until + entry, entry < end, 0)
        after = tl.where(((start > earliest) | (stop <= latest)) & (entry < end), entry + 1, after)
    return tl.max(after)


@triton.jit(do_not_specialize=["query_at", "index", "tokens", "width", "own_width", "later", "splits"])
def _attention(
    queries: tl.tensor,
    output: tl.tensor,
    split_outputs: tl.tensor,
    log_weights: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    until: tl.tensor,
    own_keys: tl.tensor,
    own_values: tl.tensor,
    own_positions: tl.tensor,
    own_until: tl.tensor,
    query_at: tl.tensor,
    index: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    own_width: tl.tensor,
    later: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A row is a token and one of the heads that share these keys."""
    blocks = tl.cdiv(tokens * GROUP, ROWS)
    sequence, kv_head = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(1)
    block = blocks - 1 - tl.program_id(0) % blocks  # The longest first.
    row = block * ROWS + tl.arange(0, ROWS)
    token, head = tl.minimum(row // GROUP, tokens - 1), kv_head * GROUP + row % GROUP
    flat_row = (sequence * tokens + token) * KV_HEADS * GROUP + head
    place = flat_row[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    query, at = tl.load(queries + place), _narrow(tl.load(query_at + sequence * tokens + token))[:, None]
    tokens_after = tokens - 1 - tl.max(token)

    total, weights = tl.zeros((ROWS, SIZE), tl.float32), tl.zeros((ROWS,), tl.float32)
    largest = tl.full((ROWS,), -1e30, tl.float32)
    context = tl.load(index + sequence)
    count = tl.where(own_width > 0, width, width - later - tokens_after)
    split, share = tl.program_id(2), tl.cdiv(count, splits)
    first, held = context * width + split * share, ((context * KV_HEADS + kv_head) * width + split * share) * SIZE
    keys, values, positions, until = keys + held, values + held, positions + first, until + first
    # Most of a long context lies after all that is hidden and before the queries, and needs no mask.
    end = tl.minimum(share, count - split * share)
    plain_end = tl.maximum(0, tl.minimum(end, count - ROWS - split * share)) // KEYS * KEYS
    plain_begin = tl.cdiv(_visible_from(at, positions, until, plain_end), KEYS) * KEYS
    for part in tl.static_range(3):
        total, largest, weights = _attend_to(
            query, at, total, largest, weights, keys, values, positions, until,
            0 if part == 0 else plain_begin if part == 1 else plain_end,
            plain_begin if part == 0 else plain_end if part == 1 else end,
            scale, SIZE, KEYS, part == 1,
        )  # fmt: skip
    first, held = sequence * own_width, (sequence * KV_HEADS + kv_head) * own_width * SIZE
    total, largest, weights = _attend_to(
        query, at, total, largest, weights, own_keys + held, own_values + held, own_positions + first,
        own_until + first, 0, tl.where(split == 0, own_width - tokens_after, 0), scale, SIZE, KEYS, False,
    )  # fmt: skip
    is_real = row < tokens * GROUP
    if splits == 1:
        tl.store(output + place, total / weights[:, None], is_real[:, None])
    else:
        # A split may hold no entry that the query can see. Its weight is then 0.
        weights, flat_row = tl.maximum(weights, 1e-30), flat_row * splits + split
        place = flat_row[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        tl.store(split_outputs + place, total / weights[:, None], is_real[:, None])
        tl.store(log_weights + flat_row, largest * _LN_2 + tl.log(weights), is_real)


@cache
def _tile(device: torch.device, element_bytes: int, has_few_rows: bool) -> tuple[int, int, int, int]:
    """Rows, keys, warps and stages: the fastest on an H100, or what fits the shared memory of a smaller card."""
    card = triton.runtime.driver.active.utils.get_device_properties(device.index) if device.type == "cuda" else {}
    if element_bytes == 2 and card.get("max_shared_mem", 0) >= _ROOMY_SHARED_BYTES:
        return (_FEW_ROWS, 64, 4, 2) if has_few_rows else (128, 64, 8, 2)
    return _FEW_ROWS if has_few_rows else 64, 32 if element_bytes == 2 else 16, 4, 2


def attention(
    query: Tensor, at: Tensor, past: Entries, index: Tensor, own: Entries | None, scale: float, later: int = 0
) -> Tensor:
    """As `plain_attention`. Without `own`, the queries' entries are in `past`, and `later` empty ones follow them."""
    (sequences, heads, tokens, size), (_, kv_heads, width, _) = query.shape, past.keys.shape
    query, group = query.transpose(1, 2).contiguous(), heads // kv_heads
    output = torch.empty_like(query)
    rows, keys, warps, stages = _tile(query.device, query.element_size(), tokens * group <= _FEW_ROWS)
    blocks = sequences * math.ceil(tokens * group / rows)
    splits = max(1, min(width // SHORTEST_SPLIT, _BUSY_PROGRAMS // (blocks * kv_heads)))
    split_shape = (*query.shape[:3], splits) if splits > 1 else (1,)
    split_outputs, log_weights = (query.new_empty(*split_shape, last, dtype=torch.float32) for last in (size, 1))
    _attention[blocks, kv_heads, splits](
        *(query, output, split_outputs, log_weights),
        *(*(part.contiguous() for part in (*past, *(own or past))), at.contiguous(), index),
        *(tokens, width, tokens if own else 0, later, splits, scale * math.log2(math.e)),
        *(kv_heads, group, size, rows, keys),
        num_warps=warps,
        num_stages=stages,
    )
    return output if splits == 1 else output.copy_(split_outputs.mul_(log_weights.softmax(3)).sum(3))
