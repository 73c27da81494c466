"""Compares two batches of contexts bit for bit."""

import torch
from torch import Tensor

from vestige.backends.transformers.state import State
from vestige.checks.bits import SAME, distances
from vestige.store.records import Difference


def compare_states(first: State, second: State, logits: tuple[Tensor, Tensor] | None = None) -> list[Difference]:
    """For each context: every bit of the two states, and of their `logits` if those are given."""
    parts: dict[str, list[Tensor]] = {}
    for slot, tensor in first.linear.items():
        parts.setdefault(f"{slot.layer}/{slot.kind}", []).append(distances(tensor, second.linear[slot]))
    for layer, kv in first.kv.items():
        other = vars(second.kv[layer])
        parts[f"{layer}/kv"] = [distances(tensor, other[name]) for name, tensor in vars(kv).items()]
    largest = {name: torch.stack(found).amax(0).tolist() for name, found in parts.items()}

    differences = []
    for index, gap in enumerate(distances(*logits).tolist() if logits else [SAME] * len(first)):
        state = {name: found[index] for name, found in largest.items() if found[index] != SAME}
        attributes = first.trace(index).remainder.differences(second.trace(index).remainder)
        storage = bool(attributes) or first.next_positions[index] != second.next_positions[index]
        differences.append(
            Difference(
                identical=gap == SAME and not state and not storage,
                logits=max(gap, 0),
                state=state,
                storage=storage,
                attributes=list(filter(None, attributes))[:4],
            )
        )
    return differences


def are_finite(state: State, logits: Tensor) -> list[bool]:
    tensors = [logits, *state.linear.values(), *(part for kv in state.kv.values() for part in (kv.keys, kv.values))]
    return torch.stack([tensor.isfinite().flatten(1).all(1).cpu() for tensor in tensors]).all(0).tolist()
