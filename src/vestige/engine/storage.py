"""Digests what a cache holds beyond the tensors that the model reads: the storage behind views, and attributes."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable
from enum import Enum
from functools import cache
from pathlib import PurePath
from typing import TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad

from vestige.core.state import Remainder
from vestige.engine.reachable import Walk, is_scalar

_LARGE_BYTES = 2**20
_WORDS, _KEYS = 2**20, 2
_LONGEST_TEXT, _MOST_BITS = 64, 128


def whole_storage(tensor: Tensor) -> Tensor:
    """Every byte of the storage that `tensor` views, sharing its memory."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _is_small_scalar(value: object) -> bool:
    """Such as a time or an id. The name of a file is not one: it stands for all that is in the file."""
    if isinstance(value, Enum):
        return is_scalar(value) and _is_small_scalar(value.value)
    if isinstance(value, str | bytes | PurePath):
        return len(os.fspath(value)) <= _LONGEST_TEXT and not os.path.isfile(value)  # noqa: PTH113
    return value.bit_length() <= _MOST_BITS if type(value) is int else is_scalar(value)


def _is_costly_to_fetch(storage: Tensor) -> bool:
    """A checkpoint is 148 MiB at 27B, and hashing it on the host takes longer than a forward call on a GPU."""
    return len(storage) >= _LARGE_BYTES and not storage.is_cpu


@cache
def _keys(device: torch.device) -> Tensor:
    halves = torch.randint(-(2**31), 2**31, (_KEYS, 2 * _WORDS), generator=torch.Generator().manual_seed(0))
    return halves.int().view(torch.int64).to(device)


def _hashed_on_device(storage: Tensor) -> Tensor:
    """A multilinear hash: two different inputs agree under one key in 2**33 at most, and there are two keys."""
    words = (pad(storage, (0, -len(storage) % 4)) if len(storage) % 4 else storage).view(torch.int32)
    return torch.cat([(_keys(part.device)[:, : len(part)] * part).sum(1) for part in words.split(_WORDS)])


def memory_digest(tensor: Tensor) -> bytes:
    storage = whole_storage(tensor)
    hashed = hashlib.sha256(b"%d" % len(storage))
    hashed.update((_hashed_on_device(storage) if _is_costly_to_fetch(storage) else storage).cpu().numpy().data)
    return hashed.digest()


def _has_nan(tensor: Tensor) -> bool:
    storage = whole_storage(tensor)
    return tensor.is_floating_point() and bool(len(storage)) and bool(storage.view(tensor.dtype).isnan().any())


def has_memory(value: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor whose elements lie in a storage of its own."""
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
    return is_dense and not hasattr(value, "__tensor_flatten__")


def digested(
    root: object,
    layers: dict[str, object],
    skip: Iterable[object],
    unread: Callable[[object], Tensor | None],
    model_state: Collection[str] = (),
    is_array: Callable[[object], bool] = lambda value: False,
) -> Remainder:
    """Digest all that can be reached from a cache, by the attribute that holds it, in its named `layers` or itself.

    `unread` gives the memory behind an array. `model_state` names the attributes of a stock cache, whose scalars are
    never set aside.
    """
    owners = {f"{name}.": vars(layer) for name, layer in layers.items()} | {"": getattr(root, "__dict__", {})}
    parts = [(owner + name, value) for owner, attributes in owners.items() for name, value in attributes.items()]
    found, walk = Remainder(), Walk([*skip, *owners.values()], is_array)
    for part, held in [*parts, ("cache", root)]:
        hashed, is_model_state = hashlib.sha256(), part.rpartition(".")[2] in model_state
        for name, value, content in walk.of(part, held):
            if content is None:
                found.uncompared.append(f"{name} ({type(value).__name__})")
            elif not is_model_state and name not in found.scalars and _is_small_scalar(value):
                found.scalars[name] = repr(value)
            else:
                hashed.update(content)
            if (tensor := unread(value)) is not None:
                found.has_nan |= _has_nan(tensor)
                hashed.update(memory_digest(tensor))
        found.digests[part] = hashed.hexdigest()
    return found


def remainder(
    root: object, read: Iterable[Tensor], skip: Iterable[object] = (), model_state: Collection[str] = ()
) -> Remainder:
    """Digest all that can be reached from `root`, but for the tensors in `read` that fill their storage."""
    compared_elsewhere = {
        id(tensor) for tensor in read if tensor.untyped_storage().nbytes() == tensor.nbytes and 0 not in tensor.stride()
    }

    def unread(value: object) -> Tensor | None:
        return value if has_memory(value) and id(value) not in compared_elsewhere else None

    layers = {
        f"layers[{index}]": layer
        for index, layer in enumerate(getattr(root, "layers", ()))
        if hasattr(layer, "__dict__")
    }
    return digested(root, layers, skip, unread, model_state)
