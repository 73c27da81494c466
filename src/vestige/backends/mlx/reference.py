"""The stock model, as the sweep and the comparison with a fresh prefill use it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, pairwise

import mlx.core as mx
import torch
from torch import Tensor

from vestige.backends.mlx.arrays import Array, to_mlx
from vestige.backends.mlx.model import LoadedModel, intercepted
from vestige.backends.mlx.state import LiveSnapshot, State, difference
from vestige.core.state import Slot, Snapshot
from vestige.store.records import Difference


def rebuilt(loaded: LoadedModel, snapshot: Snapshot) -> State:
    """A context with these tensors and nothing else."""
    cache = loaded.assemble({slot: to_mlx(tensor) for slot, tensor in snapshot.tensors.items()})
    return State(loaded, cache, snapshot.next_position, is_pinned=True)


class StockReference:
    def __init__(self, loaded: LoadedModel, tolerance: float) -> None:
        self.loaded, self.tolerance = loaded, tolerance
        self.windows, self.vocabulary = loaded.layout.windows, loaded.vocabulary
        self.amplifies_rounding = loaded.has_experts
        # A difference in the last bit can move a quantised number by a whole step.
        self.epsilon: float = max(mx.finfo(loaded.dtype).eps, 2.0**-loaded.kv_bits if loaded.kv_bits else 0.0)

    def difference(self, first: list[State], second: list[State]) -> Difference:
        return difference(first[0], second[0])

    def prefill(self, tokens: list[int], positions: list[int], call_sizes: list[int]) -> dict[Slot, Tensor]:
        """A call also ends at each gap, since mlx-lm takes one offset for all its tokens."""
        gaps = [index for index in range(1, len(tokens)) if positions[index] != positions[index - 1] + 1]
        cache = self.loaded.make_cache()
        for start, stop in pairwise(sorted({0, *gaps, *accumulate(call_sizes)})):
            self.loaded.feed(tokens[start:stop], cache, positions[start], logits=False)
        return State(self.loaded, cache).tensors

    def logits(self, snapshots: list[Snapshot], tokens: list[int]) -> Tensor:
        states = [(isinstance(one, LiveSnapshot) and one.state) or rebuilt(self.loaded, one) for one in snapshots]
        return torch.stack([state.logits_along(tokens) for state in states])

    def rounding_otherwise(self) -> AbstractContextManager[None]:
        """Every cache here comes from mlx-lm's own kernels."""
        return nullcontext()

    def poisoning(self, token: int) -> AbstractContextManager[None]:
        def poison(call: Callable[..., Array], ids: Array) -> Array:
            return mx.where((ids == token)[..., None], float("nan"), call(ids))

        return intercepted(self.loaded.embedding, poison)
