"""RMS norm and SwiGLU in plain torch: the reference for their kernels, and what a CPU runs."""

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(hidden: Tensor, weight: Tensor, offset: float, epsilon: float, gate: Tensor | None = None) -> Tensor:
    """Scaled by `offset + weight`, and by the SiLU of a `gate`."""
    squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32).square_()
    normed: Tensor = hidden * squares.div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
    normed.mul_(weight.float() + offset if offset else weight)
    return (normed if gate is None else normed.mul_(functional.silu(gate.float()))).to(hidden.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Overwrites `gate`."""
    return functional.silu(gate, inplace=True).mul_(up)
