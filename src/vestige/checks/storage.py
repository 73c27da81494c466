"""Finds what an object holds beyond the tensors that the model reads: the storage behind views, and attributes."""

import gc
import hashlib
import types
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from io import BytesIO
from uuid import UUID

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vestige.core.state import Remainder

# Code is the same for every twin, and a UUID is random whatever the span was.
_IGNORED = (type, types.ModuleType, types.CodeType, types.FrameType, UUID)
_PLAIN = (str, bytes, bytearray, array, int, float, complex, range, torch.dtype, torch.device, type(None))
_LARGE_BYTES = 2**20
_WORDS, _KEYS = 2**20, 2


def whole_storage(tensor: Tensor) -> Tensor:
    """Every byte of the storage that `tensor` views, sharing its memory."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _children(value: object) -> Iterable[object]:
    if isinstance(value, Tensor | BytesIO | memoryview):
        return ()
    if isinstance(value, np.ndarray | np.generic):
        return [value.base]
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, types.FunctionType):  # Not its globals, which reach the whole process.
        return [value.__defaults__, value.__kwdefaults__, value.__closure__]
    getattr(value, "__dict__", None)  # Python makes it on first use, and reports other children until then.
    return gc.get_referents(value)


def _walk(root: object, seen: dict[int, object]) -> Iterator[object]:
    """All that can be reached from `root`. Visited objects are kept alive in `seen`, so that no id is used twice."""
    queue = deque([root])
    while queue:
        value = queue.popleft()
        if isinstance(value, _PLAIN):
            yield value
        elif id(value) not in seen and not isinstance(value, _IGNORED):
            seen[id(value)] = value
            yield value
            queue.extend(_children(value))
            queue.extend(getattr(value, "__dict__", {}).items())


def reachable(root: object, skip: Iterable[object] = ()) -> Iterator[object]:
    return _walk(root, {id(one): one for one in skip})


def reachable_tensors(root: object, skip: Iterable[object] = ()) -> list[Tensor]:
    return [value for value in reachable(root, skip) if isinstance(value, Tensor)]


def _attributes(root: object) -> Iterator[tuple[str, object]]:
    """Named parts of a cache, and last the whole, for whatever they do not cover."""
    for index, layer in enumerate(getattr(root, "layers", ())):
        yield from ((f"layers[{index}].{name}", value) for name, value in vars(layer).items())
    yield from vars(root).items()
    yield "", root


def _bytes_of(value: object) -> bytes:
    if isinstance(value, _PLAIN):
        return repr(value).encode()
    if isinstance(value, np.ndarray | np.generic | memoryview):
        return value.tobytes()
    return value.getvalue() if isinstance(value, BytesIO) else b""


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


def digested(
    parts: Iterable[tuple[str, object]], unread: Callable[[object], Tensor | None], skip: Iterable[object] = ()
) -> Remainder:
    """Digest all that can be reached from each named part. `unread` gives the memory behind an engine's array."""
    found, seen = Remainder(), {id(one): one for one in skip}
    for name, attribute in parts:
        hashed = hashlib.sha256()
        for value in _walk(attribute, seen):
            hashed.update(_bytes_of(value))
            if (tensor := unread(value)) is not None:
                storage = whole_storage(tensor)
                if tensor.is_floating_point() and len(storage):
                    found.has_nan |= bool(storage.view(tensor.dtype).isnan().any())
                if _is_costly_to_fetch(storage):
                    hashed.update(_bytes_of(len(storage)))
                    storage = _hashed_on_device(storage)
                hashed.update(storage.cpu().numpy().data)
        found.digests[name] = hashed.hexdigest()
    return found


def remainder(root: object, read: Iterable[Tensor], skip: Iterable[object] = ()) -> Remainder:
    """Digest all that can be reached from `root`, but for the tensors in `read` that fill their storage."""
    compared_elsewhere = {
        id(tensor) for tensor in read if tensor.untyped_storage().nbytes() == tensor.nbytes and 0 not in tensor.stride()
    }

    def unread(value: object) -> Tensor | None:
        return value if isinstance(value, Tensor) and id(value) not in compared_elsewhere else None

    return digested(_attributes(root), unread, skip)
