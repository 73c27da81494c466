"""Moves arrays between mlx and torch, in which the checks are written. No bit changes on the way."""

from typing import Any

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

Array = Any
"""An `mx.array`."""

# numpy has no bfloat16, so arrays cross it as integers of the same width.
_INTEGERS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


def dtype_name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def raw_view(array: Array) -> np.ndarray[Any, Any]:
    """The array's own memory, with its strides."""
    return np.asarray(array.view(getattr(mx, _INTEGERS[array.itemsize])))


def from_raw(raw: np.ndarray[Any, Any], like: Array) -> Tensor:
    """Integers stay signed: torch cannot compute with most unsigned ones."""
    tensor = torch.from_numpy(raw)
    return tensor.view(getattr(torch, dtype_name(like.dtype))) if mx.issubdtype(like.dtype, mx.floating) else tensor


def to_torch(array: Array) -> Tensor:
    return from_raw(raw_view(array).copy(), array)


def to_mlx(tensor: Tensor) -> Array:
    raw = tensor.contiguous().view(getattr(torch, _INTEGERS[tensor.element_size()]))
    return mx.array(raw.numpy()).view(getattr(mx, dtype_name(tensor.dtype)))
