"""The stock model, as the sweep and the comparison with a fresh prefill use it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from vestige.backends.transformers import stock
from vestige.backends.transformers.engine import Engine
from vestige.backends.transformers.gates import amplifies_rounding
from vestige.backends.transformers.scoring import logits_along
from vestige.backends.transformers.state import State
from vestige.backends.transformers.twins import compare_states
from vestige.core.state import Slot, Snapshot
from vestige.store.records import Difference

_LONGEST_CALL = 4096


class StockReference:
    def __init__(self, engine: Engine, tolerance: float) -> None:
        self.engine, self.loaded, self.tolerance = engine, engine.loaded, tolerance
        self.windows, self.vocabulary = self.loaded.layout.windows, self.loaded.vocabulary
        self.epsilon = self.loaded.epsilon
        self.amplifies_rounding = amplifies_rounding(self.loaded, tolerance)

    def difference(self, first: State, second: State) -> Difference:
        return compare_states(first, second)[0]

    def prefill(self, tokens: list[int], positions: list[int], call_sizes: list[int]) -> dict[Slot, Tensor]:
        if self.loaded.stepwise and call_sizes:
            sizes = [call_sizes[0], *[1] * sum(call_sizes[1:])]
        else:
            sizes = [min(_LONGEST_CALL, size - at) for size in call_sizes for at in range(0, size, _LONGEST_CALL)]
        if not tokens:
            return self.loaded.layout.blank()
        cache = stock.prefilled_cache(self.loaded.model, tokens, positions, sizes)
        return dict(sorted(self.loaded.layout.extract(cache).items()))

    def logits(self, snapshots: list[Snapshot], tokens: list[int]) -> Tensor:
        state = State.stack([State.of(snapshot.tensors, snapshot.next_position) for snapshot in snapshots])
        return logits_along(self.engine, state, tokens)

    def rounding_otherwise(self) -> AbstractContextManager[None]:
        return stock.rounded_otherwise(self.loaded.model, self.epsilon)

    @contextmanager
    def poisoning(self, token: int) -> Iterator[None]:
        def poison(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], embedded: Tensor) -> Tensor:
            ids = next(iter((*args, *kwargs.values()))).to(embedded.device)
            return embedded.masked_fill((ids == token)[..., None], torch.nan)

        with self.loaded.model.get_input_embeddings().register_forward_hook(poison, with_kwargs=True):
            yield
