"""CUDA graphs for a CPU: a capture notes torch's operations, and a replay runs them again on the same tensors."""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vestige.backends.transformers.batched import model as engine
from vestige.backends.transformers.kernels import graphs
from vestige.backends.transformers.kernels.entries import plain_attention
from vestige.backends.transformers.kernels.fusion import Fusion


class Graph(TorchDispatchMode):
    def capture_begin(self, pool, capture_error_mode):
        self.operations = []
        self.__enter__()

    def pool(self):
        return None

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, tree_leaves(result)))
        return result

    def replay(self):
        for operation, args, kwargs, captured in self.operations:
            for old, new in zip(captured, tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def attention(query, at, past, index, own, scale, later=0):
    return plain_attention(query, at, past, index, own, scale)


def install(monkeypatch):
    """On a GPU the real ones are used."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(engine, "can_capture", lambda device: True)
        monkeypatch.setattr(graphs, "can_capture", lambda device: True)
        monkeypatch.setattr(graphs, "capturing_on", nullcontext)
        monkeypatch.setattr(graphs, "with_waits", lambda work: (work(), False))
        monkeypatch.setattr(Fusion, "find_attention", lambda self, shapes: setattr(self, "attention", attention))
