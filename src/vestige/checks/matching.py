"""For the probes that read the state: how near each candidate's state is to a cache's, and a sketch of a state."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from vestige.core.state import Slot, Snapshot

Tensors = dict[Slot, Tensor]
_MOST_FEATURES = 16_384
_LEAST_SHARE = 1e-8
"""A distance counts as at least this share of the mean one, so that rounding cannot decide."""
SKETCH_WIDTH = 1024


def in_bfloat16(tensor: Tensor) -> Tensor:
    return tensor.bfloat16().float()


def in_int8(tensor: Tensor) -> Tensor:
    """With a scale for each row of the last dimension, as quantised caches have."""
    scale = tensor.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (tensor / scale).round() * scale


STORAGE: dict[str, Callable[[Tensor], Tensor]] = {"bf16": in_bfloat16, "int8": in_int8}


def all_held(snapshot: Snapshot) -> Tensors:
    """Masked KV entries too: a mask does not bind whoever holds the cache."""
    return snapshot.tensors | snapshot.hidden


def features(tensors: list[Tensor]) -> Tensor:
    """[tensors, features], thinned evenly where there are very many."""
    return batch_features(tensor.reshape(1, -1) for tensor in tensors)


def batch_features(batches: Iterable[Tensor]) -> Tensor:
    """As `features`, of each row of each batch."""
    return torch.cat([_thinned(batch.flatten(1)) for batch in batches]).float()


def _thinned(rows: Tensor) -> Tensor:
    """A copy if any are left out, so that the rest can be freed."""
    return rows[:, :: rows.shape[1] // _MOST_FEATURES + 1 | 1].contiguous()


def _last(tensor: Tensor, entries: int | None) -> Tensor:
    return tensor if entries is None else tensor[:, :, tensor.shape[2] - entries :]


class Candidates:
    """The states that the candidates would leave. `tail` tokens follow the spans."""

    def __init__(self, states: list[Tensors], tail: int) -> None:
        self.states, self.tail = states, tail
        self._features: dict[tuple[Slot, int | None], Tensor | None] = {}

    def _entries(self, slot: Slot, held: Tensor) -> int | None:
        """KV entries are lined up from the end. Where some were removed, only those after the spans correspond."""
        if slot.is_linear:
            return None
        own, counts = held.shape[2], [state[slot].shape[2] for state in self.states]
        return min(counts) if own in counts else min(self.tail, own, *counts)

    def _features_of(self, slot: Slot, entries: int | None) -> Tensor | None:
        """None where the candidates are alike. Batches round differently, which is no difference between them."""
        if (slot, entries) not in self._features:
            found = features([_last(state[slot], entries) for state in self.states])
            differ = (found - found[0]).abs().max() > 10 * torch.finfo(torch.float32).eps * found.abs().max()
            self._features[slot, entries] = found if differ else None
        return self._features[slot, entries]

    def nearness(self, held: Tensors, storage: str = "") -> list[float]:
        """Higher is nearer. Each tensor votes by the log of its distances, so one exact match outweighs the rest."""
        votes = []
        for slot in self.states[0]:
            entries = self._entries(slot, held[slot])
            own = _last(held[slot], entries)
            if own.numel() and (candidates := self._features_of(slot, entries)) is not None:
                target = features([STORAGE[storage](own.float()) if storage else own])
                votes.append((candidates - target).square().sum(1))
        if not votes:
            return [0.0] * len(self.states)
        distances = torch.stack([vote.to(votes[0].device) for vote in votes]).cpu().double()
        return (0 - (distances / distances.mean(1, keepdim=True)).clamp(min=_LEAST_SHARE).log().sum(0)).tolist()


def sketch(snapshot: Snapshot) -> list[float]:
    """A state in few enough numbers to store. Random signs and sums keep inner products; each head weighs alike."""
    held = all_held(snapshot).items()
    parts = [
        tensor.flatten(2) if slot.kind == "recurrent" else tensor.flatten(1)[:, None]
        for slot, tensor in held
        if slot.is_linear
    ]
    parts += [tensor.float().sum(2) for slot, tensor in held if not slot.is_linear]
    total = torch.zeros(SKETCH_WIDTH)
    for index, part in enumerate(parts):
        flat = normalize(part.float(), dim=2).flatten()
        flat = pad(flat, (0, -len(flat) % SKETCH_WIDTH))
        signs = torch.randint(2, flat.shape, generator=torch.Generator().manual_seed(index)) * 2 - 1
        total += (flat * signs.to(flat.device)).view(-1, SKETCH_WIDTH).sum(0).cpu()
    return total.double().round(decimals=4).tolist()
