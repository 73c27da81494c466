"""Cuts a model's forward call into piecewise graphs: at the embedding, and wherever one token reads another."""

from functools import partial
from typing import Any

from torch import Tensor

from vestige.backends.transformers.batched import calls
from vestige.backends.transformers.batched.attention import PendingKernel
from vestige.backends.transformers.batched.calls import LinearRows, Offer
from vestige.backends.transformers.batched.state import State
from vestige.backends.transformers.kernels.delta import DeltaKernel, Sequences
from vestige.backends.transformers.kernels.fusion import Fusion
from vestige.backends.transformers.kernels.graphs import PiecewiseGraphs

SIZES = (16, 128, 256, 384)
"""Tokens in a call. Past the last the GPU takes about as long as the host."""

_Call = tuple[LinearRows, Offer]


def _embed(embedding: Any, call: _Call, ids: Tensor) -> Any:
    """Outside the graphs, so that the sweep's hooks on it still run."""
    return embedding(ids)


def _advance(index: int, kernel: DeltaKernel, call: _Call, *inputs: Tensor) -> Tensor:
    return call[0].advance(index, kernel, *inputs)


def _attend(layer: int, scale: float, call: _Call, *inputs: Tensor) -> Tensor:
    query, keys, values = (tensor.transpose(1, 2) for tensor in inputs)
    pending, _ = call[1](layer, keys, values)
    assert isinstance(pending, PendingKernel)
    return pending.attend(query, scale)


class _Cutter(LinearRows):
    """Stands in for a call's state, and cuts wherever that would be used."""

    def __init__(self, graphs: PiecewiseGraphs) -> None:
        super().__init__(State({}, {}, ()), Sequences(writes=False))
        self.graphs = graphs

    def advance(self, index: int, kernel: DeltaKernel, mixed: Tensor, decay: Tensor, strength: Tensor) -> Tensor:
        shape = (*decay.shape, kernel.layer.value_size)
        return self.graphs.cut(partial(_advance, index, kernel), (mixed, decay, strength), shape, mixed.dtype)

    def offer(self, layer: int, keys: Tensor, values: Tensor) -> tuple[PendingKernel, Tensor]:
        def attend(query: Tensor, scale: float) -> Tensor:
            inputs = [tensor.transpose(1, 2) for tensor in (query, keys, values)]
            return self.graphs.cut(partial(_attend, layer, scale), inputs, inputs[0].shape, query.dtype)

        return PendingKernel(keys, attend), values

    def embed(self, embedding: Any, args: tuple[Tensor], embedded: Tensor) -> Tensor:
        return self.graphs.cut(partial(_embed, embedding), args, embedded.shape, embedded.dtype)


def capture(fusion: Fusion) -> PiecewiseGraphs | None:
    """For a dense model whose attention and linear layers are all fused: there, padding changes no token's bits."""
    loaded = fusion.loaded
    has_other_state = loaded.layout.linear and not fusion.takes_padding
    if has_other_state or loaded.has_experts or loaded.is_quantised or not loaded.is_stock():
        return None
    graphs = PiecewiseGraphs(SIZES, loaded.device)
    cutter = _Cutter(graphs)
    with loaded.model.get_input_embeddings().register_forward_hook(cutter.embed):
        try:
            is_whole = graphs.capture(lambda ids, at: calls.run(fusion, ids, at, cutter, cutter.offer)[0])
        except Exception:  # The model's own code, which may fail in any way under a capture.
            return None
    return graphs if is_whole else None
