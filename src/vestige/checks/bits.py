"""Compares tensors bit for bit."""

import torch
from torch import Tensor

UNLIKE = 1e30
"""Stands for the distance between tensors of different shapes, or with a NaN."""
SAME = -1.0


def distances(first: Tensor, second: Tensor) -> Tensor:
    """For each context, the largest difference, or `SAME` where the bits are equal. Bits, since 0.0 == -0.0."""
    if first.shape != second.shape:
        return torch.full((len(first),), UNLIKE)
    if first is second or not first.numel():
        return torch.full((len(first),), SAME)
    first, second = first.flatten(1).contiguous(), second.flatten(1).contiguous()
    same = (first.view(torch.uint8) == second.view(torch.uint8)).all(1)
    gap = (first - second).abs().amax(1).float().nan_to_num(UNLIKE, UNLIKE)
    return gap.masked_fill(same, SAME).cpu()
