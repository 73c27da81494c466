"""Moves KV entries to earlier positions, as a context shift does, without knowing the model's kind of RoPE."""

from dataclasses import replace

import torch
from torch import Tensor

from vestige.backends.transformers.batched.state import NEVER, Ranges, State
from vestige.backends.transformers.model.cache import new_cache, tensors_of
from vestige.backends.transformers.model.loaded import LoadedModel
from vestige.core.arm import UnfitArmError
from vestige.core.state import Slot

_WORST_FIT = 0.05
_START_POSITIONS = 32


class Rotations:
    """A lone token attends only to itself, so its entries at two positions differ by the rotation alone.

    That rotation is fitted by least squares, on enough tokens to span a head. They start at different positions,
    because the keys at one position may leave directions out.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        if loaded.layout.indexers:
            raise UnfitArmError("the arm 'evict-shift' cannot move the keys of this model's sparse-attention indexer")
        self.loaded = loaded
        heads = [tensor.shape for slot, tensor in loaded.layout.blank().items() if not slot.is_linear]
        count = min(loaded.vocabulary, max(4 * size // number + 1 for _, number, _, size in heads))
        self.ids = torch.linspace(0, loaded.vocabulary - 1, count, device=loaded.device).long()[:, None]
        self.at_start = self._entries_moved_by(0)
        self.known: dict[int, dict[Slot, Tensor]] = {}

    def _entries_moved_by(self, distance: int) -> dict[Slot, Tensor]:
        cache = new_cache(self.loaded.model)
        starts = torch.arange(len(self.ids), device=self.ids.device)[:, None] % _START_POSITIONS
        self.loaded.call(self.ids, starts + distance, cache)
        return {
            slot: tensor.flatten(0, 2).cpu().double()
            for slot, tensor in tensors_of(cache).items()
            if not slot.is_linear
        }

    def back_by(self, distance: int) -> dict[Slot, Tensor]:
        """A matrix for each tensor that depends on position."""
        if distance not in self.known:
            self.known[distance] = {}
            for slot, moved in self._entries_moved_by(distance).items():
                wanted = self.at_start[slot]
                if (moved - wanted).norm() > 10 * torch.finfo(self.loaded.dtype).eps * wanted.norm():
                    # The nearest orthogonal matrix, which rounding errors cannot stretch.
                    left, _, right = torch.linalg.svd(moved.T @ wanted)
                    self.known[distance][slot] = left @ right
                    if (moved @ left @ right - wanted).norm() > _WORST_FIT * wanted.norm():
                        raise UnfitArmError("the arm 'evict-shift' needs rotary positions, and this model has others")
        return self.known[distance]

    def close_gaps(self, evicted: State, spans: Ranges) -> State:
        state = evicted.take(range(len(evicted)))
        for index, own in enumerate(spans):
            for span in reversed(own):
                rotations = self.back_by(len(span))
                for layer, kv in state.kv.items():
                    later = (kv.positions[index] >= span.stop) & (kv.positions[index] != NEVER)
                    kv.positions[index, later] -= len(span)
                    for slot, tensor in ((Slot(layer, "keys"), kv.keys), (Slot(layer, "values"), kv.values)):
                        if slot in rotations:
                            rotation = rotations[slot].to(tensor.device, torch.float32)
                            tensor[index, :, later] = (tensor[index, :, later].float() @ rotation).to(tensor.dtype)
        ends = tuple(end - sum(map(len, own)) for end, own in zip(state.next_positions, spans, strict=True))
        return replace(state, next_positions=ends)
