"""Piecewise CUDA graphs: a forward call's token-wise work is replayed, and what touches state runs between the pieces.

A short call otherwise spends three times as long launching kernels as running them. The pieces see one row of tokens
and no state, so one capture serves every batch, length and context that fits its size.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")
Operation = Callable[..., Tensor]
"""Runs between two pieces, on the running call and on tensors that begin [rows, tokens]."""


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def with_waits(work: Callable[[], _Result]) -> tuple[_Result, bool]:
    """The result, and whether the host waited for the GPU on the way. Such work cannot be captured."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return result, any("called a synchronizing" in str(warning.message) for warning in caught)


# cuBLAS keeps a workspace for each stream that it has seen.
_capture_stream = cache(torch.cuda.Stream)


@contextmanager
def capturing_on(device: torch.device) -> Iterator[object]:
    """Graphs are captured on a stream of their own. Gives a memory pool for them to share."""
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
            yield torch.cuda.graph_pool_handle()
    finally:
        torch.cuda.synchronize(device)


class _Piece(NamedTuple):
    graph: torch.cuda.CUDAGraph
    operation: Operation | None
    """None after the last piece, whose one input is the logits."""
    buffers: Sequence[Tensor]
    """The operation's inputs, then its output."""


class PiecewiseGraphs:
    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.device, self.most_tokens = sorted(sizes), device, max(sizes)
        self._ids, self._positions = torch.zeros(2, self.most_tokens, dtype=torch.long, device=device)
        self._buffers: dict[object, Tensor] = {}
        """All layers and sizes pass their tensors through the same few."""
        self._pieces: dict[int, list[_Piece]] = {}
        self._open: torch.cuda.CUDAGraph | None = None
        self._size = 0
        self._pool: Any = None

    def _buffer(self, place: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if tuple(shape[:2]) != (1, self._size):
            raise ValueError(f"expected one row of {self._size} tokens, not {list(shape)}")
        if (key := (place, *shape[2:], dtype)) not in self._buffers:
            self._buffers[key] = torch.zeros(self.most_tokens, *shape[2:], dtype=dtype, device=self.device)
        return self._buffers[key]

    def _stored(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        buffers = [self._buffer(place, tensor.shape, tensor.dtype) for place, tensor in enumerate(tensors)]
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer[None, : self._size].copy_(tensor)
        return buffers

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open = graph

    def _end(self, operation: Operation | None, buffers: Sequence[Tensor]) -> None:
        if graph := self._open:
            self._open = None
            graph.capture_end()
            self._pieces.setdefault(self._size, []).append(_Piece(graph, operation, buffers))

    def cut(self, operation: Operation, inputs: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """From within the forward call: end a piece here. Gives the tensor in which `operation`'s output will lie."""
        buffers, output = self._stored(inputs), self._buffer(-1, shape, dtype)
        if self._open:
            self._end(operation, [*buffers, output])
            self._begin()
        # A copy, since the next operation overwrites the buffer.
        return output[None, : self._size].clone()

    def capture(self, forward: Callable[[Tensor, Tensor], Tensor]) -> bool:
        """`forward` goes from ids and positions to every token's logits. False if it cannot be captured."""

        def logits() -> list[Tensor]:
            return self._stored([forward(self._ids[None, : self._size], self._positions[None, : self._size])])

        with capturing_on(self.device) as self._pool:
            # A plain run compiles the kernels, and makes the buffers outside the graphs' memory.
            self._size = self.most_tokens
            if with_waits(logits)[1]:
                return False
            for size in reversed(self.sizes):
                self._size, last = size, list[Tensor]()
                self._begin()
                try:
                    last = logits()
                finally:
                    self._end(None, last)
        return True

    @torch.no_grad()
    def replay(self, ids: Tensor, positions: Tensor, call: object) -> Tensor:
        """Every token's logits, valid until the next replay. Each operation is given `call`."""
        count, views = ids.numel(), dict[int, Tensor]()

        def view(buffer: Tensor) -> Tensor:
            if id(buffer) not in views:
                views[id(buffer)] = buffer[:count].view(*ids.shape, *buffer.shape[1:])
            return views[id(buffer)]

        view(self._ids).copy_(ids)
        view(self._positions).copy_(positions)
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            for graph, operation, buffers in self._pieces[next(size for size in self.sizes if size >= count)]:
                graph.replay()
                *inputs, output = map(view, buffers)
                if operation:
                    output.copy_(operation(call, *inputs))
        return output
