"""Replays the stock delta rule from a CUDA graph: the same kernels and the same bits, in far fewer launches.

Without fla, transformers runs it as many small torch operations. A graph takes a third off a short call at 27B.
It has no weights, so the graph that is captured in a call's first linear layer serves all the others.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from vestige.backends.transformers import graphs
from vestige.backends.transformers.cache import tensors_of
from vestige.backends.transformers.model import LoadedModel
from vestige.backends.transformers.sdpa import without_cudnn_attention
from vestige.checks.bits import have_same_bits

_NAME = "torch_chunk_gated_delta_rule"
FEWEST_LAYERS = 8
"""An estimate of how many replays it takes to pay for a capture and its check."""
_MOST_QUERY_BYTES = 16 * 2**20
"""1,365 tokens at 27B. A graph still saves a fifth at 1,024 tokens, and at 2,200 only holds memory."""

Outputs = tuple[Tensor | None, ...]
Work = Callable[[list[Any]], Outputs]


class _Captured:
    def __init__(self, work: Work, like: list[Any], previous: "_Captured | None") -> None:
        """Takes over the memory of `previous`, if that is enough. A pool is of no use once its graphs are gone."""
        self.inputs = [torch.zeros_like(one) if isinstance(one, Tensor) else one for one in like]
        self.graph, self.room, pool = torch.cuda.CUDAGraph(), like[0].nbytes, None
        if previous and previous.room >= self.room:
            self.room, pool = previous.room, previous.graph.pool()
        with graphs.capturing_on(like[0].device):
            self.graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.outputs = work(self.inputs)
            finally:
                self.graph.capture_end()

    def __call__(self, given: list[Any]) -> Outputs:
        for held, one in zip(self.inputs, given, strict=True):
            if isinstance(held, Tensor):
                held.copy_(one)
        self.graph.replay()
        return tuple(one if one is None else one.clone() for one in self.outputs)


def _fits_a_graph(given: list[Any]) -> bool:
    """A tensor inside another argument would not be copied in."""
    is_flat = all(isinstance(one, Tensor | int | float | str | None) for one in given)
    return is_flat and given[0].nbytes <= _MOST_QUERY_BYTES


def _agree(found: Outputs, expected: Outputs) -> bool:
    pairs = zip(found, expected, strict=True)
    return have_same_bits((one, other) for one, other in pairs if one is not None and other is not None)


def _is_from_transformers(function: object) -> bool:
    """Not by `__module__`, which a user's wrapper may have copied. The `kernels` package makes it a torch module."""
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return home.startswith("transformers.") and "forward" not in vars(function)


class _DeltaRuleGraph:
    """Each graph must first give the bits that the function itself has just given. After one fails, none is tried."""

    def __init__(self, model: Any) -> None:
        self._names = vars(sys.modules[type(model.get_decoder()).__module__])
        self._last: _Captured | None = None
        self._has_failed = False

    def _run_and_capture(self, work: Work, given: list[Any]) -> Outputs:
        expected, waits = graphs.with_waits(lambda: work(given))
        previous, self._last = self._last, None
        with suppress(RuntimeError):  # As when the graph's memory is not to be had.
            if not waits and _agree((captured := _Captured(work, given, previous))(given), expected):
                self._last = captured
        self._has_failed = self._last is None
        return expected

    @contextmanager
    def active(self) -> Iterator[None]:
        """Around calls that vestige makes of the stock model. Other threads get the function itself."""
        function, thread = self._names.get(_NAME), threading.current_thread()
        if function is None or not _is_from_transformers(function):
            yield
            return
        known: list[object] = []

        def replayed(*args: Any, **kwargs: Any) -> Outputs:
            nonlocal known

            def plainly(values: list[Any]) -> Outputs:
                return tuple(function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))))

            given = [*args, *kwargs.values()]
            if self._has_failed or threading.current_thread() is not thread or not _fits_a_graph(given):
                return plainly(given)
            signature = [*kwargs, *((one.shape, one.dtype) if isinstance(one, Tensor) else one for one in given)]
            if self._last and signature == known:
                return self._last(given)
            expected, known = self._run_and_capture(plainly, given), signature
            return expected

        self._names[_NAME] = replayed
        try:
            yield
        finally:
            self._names[_NAME] = function


def _is_worthwhile(loaded: LoadedModel) -> bool:
    if not graphs.can_capture(loaded.device) or len(loaded.layout.linear_layers) < FEWEST_LAYERS:
        return False
    return all(weight.device == loaded.device for weight in loaded.model.parameters()) and not find_spec("fla")


@without_cudnn_attention()
def _after_a_call(loaded: LoadedModel) -> list[Tensor]:
    """The logits and the cache, from a linear state that differs from layer to layer."""
    tensors = {slot: blank + 0.01 * (1 + slot.layer) for slot, blank in loaded.layout.blank().items()}
    cache = loaded.layout.assemble(tensors, 0)
    return [loaded.feed(list(range(3, 10)), 0, cache), *tensors_of(cache).values()]


def speed_up_stock_calls(loaded: LoadedModel) -> None:
    """Only if every layer's state keeps its bits. A capture checks one layer, and the gates trust the stock model."""
    if _is_worthwhile(loaded):
        expected, active = _after_a_call(loaded), _DeltaRuleGraph(loaded.model).active
        with active():
            if have_same_bits(zip(_after_a_call(loaded), expected, strict=True)):
                loaded.stock_calls = active
