"""Compares tensors bit for bit."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

UNLIKE = 1e30
"""Stands for the distance between tensors of different shapes, or with a NaN."""
SAME = -1.0


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).contiguous().view(torch.uint8)


def distances(first: Tensor, second: Tensor) -> Tensor:
    """For each context, the largest difference, or `SAME` where the bits are equal. Bits, since 0.0 == -0.0."""
    if first.shape != second.shape:
        return torch.full((len(first),), UNLIKE)
    if first is second or not first.numel():
        return torch.full((len(first),), SAME)
    same = (_bytes(first) == _bytes(second)).all(1)
    gap = (first - second).flatten(1).abs().amax(1).float().nan_to_num(UNLIKE, UNLIKE)
    return gap.masked_fill(same, SAME).cpu()


def have_same_bits(pairs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    """Quicker than `distances`, with one wait for each device."""
    flags = defaultdict(list)
    for first, second in pairs:
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        if first is not second and first.numel():
            flags[first.device].append(_bytes(first).ne(_bytes(second)).any())
    return not any(torch.stack(own).any() for own in flags.values())
