"""Compares two batches of contexts bit for bit."""

from itertools import chain, starmap

import torch
from torch import Tensor

from vestige.backends.transformers.batched.state import State
from vestige.engine.bits import SAME, distances, have_same_bits


def state_gaps(first: State, second: State) -> list[dict[str, float]]:
    """For each context, the largest difference in each layer and kind of state whose bits differ."""
    parts: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for slot, tensor in first.linear.items():
        parts.setdefault(f"{slot.layer}/{slot.kind}", []).append((tensor, second.linear[slot]))
    for layer, kv in first.kv.items():
        parts[f"{layer}/kv"] = list(zip(vars(kv).values(), vars(second.kv[layer]).values(), strict=True))
    if have_same_bits(chain.from_iterable(parts.values())):
        parts = {}
    largest = {name: torch.stack([*starmap(distances, pairs)]).amax(0).tolist() for name, pairs in parts.items()}
    return [{name: found[at] for name, found in largest.items() if found[at] != SAME} for at in range(len(first))]


def are_finite(state: State) -> list[bool]:
    tensors = [*state.linear.values(), *(part for kv in state.kv.values() for part in (kv.keys, kv.values))]
    return torch.stack([tensor.isfinite().flatten(1).all(1).cpu() for tensor in tensors]).all(0).tolist()
