"""RMS norm and SwiGLU as Triton kernels, each one pass over its input."""

import math

import triton
import triton.language as tl
from torch import Tensor

_NORM_ELEMENTS, _SWIGLU_ELEMENTS = 4096, 2048


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    gate: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    offset: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = (row < rows) & (column < SIZE)
    values = tl.load(hidden + row * STRIDE + column, live, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    values *= tl.load(weight + column, column < SIZE, 0.0).to(tl.float32) + offset
    if gate is not None:
        gating = tl.load(gate + row * SIZE + column, live, 0.0).to(tl.float32)
        values *= gating * tl.sigmoid(gating)
    tl.store(output + row * SIZE + column, values, live)


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, live = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    gating = tl.load(gate + at, live).to(tl.float32)
    tl.store(gate + at, gating * tl.sigmoid(gating) * tl.load(up + at, live).to(tl.float32), live)


def rms_norm(hidden: Tensor, weight: Tensor, offset: float, epsilon: float, gate: Tensor | None = None) -> Tensor:
    size, output = hidden.shape[-1], hidden.new_empty(hidden.shape)
    flat = hidden.reshape(-1, size)
    flat = flat if flat.stride(1) == 1 else flat.contiguous()
    block = 1 << (size - 1).bit_length()
    rows, block_rows = flat.shape[0], max(1, _NORM_ELEMENTS // block)
    _rms_norm[(math.ceil(rows / block_rows),)](
        *(flat, weight, None if gate is None else gate.contiguous(), output, rows, float(offset), float(epsilon)),
        *(size, flat.stride(0), block_rows, block),
        num_warps=8,
    )
    return output


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate, size = gate.contiguous(), gate.shape[-1]
    _swiglu[gate.numel() // size, math.ceil(size / _SWIGLU_ELEMENTS)](gate, up.contiguous(), size, _SWIGLU_ELEMENTS)
    return gate
