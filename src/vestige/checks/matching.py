"""Scores candidates by how near the state that each would leave is to the one that is held."""

from collections.abc import Callable

import torch
from torch import Tensor

from vestige.core.state import Slot, Snapshot

Tensors = dict[Slot, Tensor]
_MOST_FEATURES = 16_384
_LEAST_SHARE = 1e-8
"""A distance counts as at least this share of the mean one, so that rounding cannot decide."""


def in_bfloat16(tensor: Tensor) -> Tensor:
    return tensor.bfloat16().float()


def in_int8(tensor: Tensor) -> Tensor:
    """With a scale for each row of the last dimension, as quantised caches have."""
    scale = tensor.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (tensor / scale).round() * scale


STORAGE: dict[str, Callable[[Tensor], Tensor]] = {"bf16": in_bfloat16, "int8": in_int8}


def all_held(snapshot: Snapshot, storage: str = "") -> Tensors:
    """Masked KV entries too: a mask does not bind whoever holds the cache."""
    tensors = snapshot.tensors | snapshot.hidden
    return {
        slot: STORAGE[storage](tensor.float()) if storage and tensor.numel() else tensor
        for slot, tensor in tensors.items()
    }


def features(tensors: list[Tensor]) -> Tensor:
    """[tensors, features], thinned evenly where there are very many."""
    step = tensors[0].numel() // _MOST_FEATURES + 1 | 1
    return torch.stack([tensor.flatten()[::step] for tensor in tensors]).float()


def _aligned(slot: Slot, held: Tensor, possible: list[Tensor], tail: int) -> list[Tensor]:
    """KV entries are lined up from the end. Where some have been removed, only those after the spans correspond."""
    if slot.is_linear:
        return [held, *possible]
    counts = [tensor.shape[2] for tensor in (held, *possible)]
    count = min(counts) if counts[0] in counts[1:] else min(tail, *counts)
    return [tensor[:, :, tensor.shape[2] - count :] for tensor in (held, *possible)]


def nearness(held: Tensors, possible: list[Tensors], tail: int) -> list[float]:
    """Higher is nearer. Each tensor votes by the logarithm of its distances, so one exact match outweighs the rest."""
    scores = torch.zeros(len(possible), dtype=torch.float64)
    for slot in possible[0]:
        own, *others = _aligned(slot, held[slot], [one[slot] for one in possible], tail)
        if not own.numel():
            continue
        target, candidates = features([own]), features(others)
        # Batches round differently, which is no difference between candidates.
        if (candidates - candidates[0]).abs().max() > 10 * torch.finfo(torch.float32).eps * candidates.abs().max():
            distances = (candidates - target).square().sum(1).cpu().double()
            scores -= (distances / distances.mean()).clamp(min=_LEAST_SHARE).log()
    return scores.tolist()
