"""Finds what an object holds beyond the tensors that the model reads: the storage behind views, and stashes."""

import gc
import hashlib
import types
from array import array
from collections import deque
from collections.abc import Iterable
from io import BytesIO
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

# Code is the same for every twin, and a UUID is random whatever the span was.
_IGNORED = (type, types.ModuleType, types.CodeType, types.FrameType, UUID)
_PLAIN = (str, bytes, bytearray, array, int, float, complex, range, torch.dtype, torch.device, type(None))


def whole_storage(tensor: Tensor) -> Tensor:
    """Every byte of the storage that `tensor` views, sharing its memory."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, types.FunctionType):  # Not its globals, which reach the whole process.
        return [value.__defaults__, value.__kwdefaults__, value.__closure__]
    getattr(value, "__dict__", None)  # Python makes it on first use, and reports other parts until then.
    return gc.get_referents(value)


def remainder(root: object, read: Iterable[Tensor], skip: Iterable[object] = ()) -> str:
    """A digest of all that can be reached from `root`, but for tensors in `read` that fill their storage."""
    compared = {
        id(tensor) for tensor in read if tensor.untyped_storage().nbytes() == tensor.nbytes and 0 not in tensor.stride()
    }
    # Visited objects are kept alive, so that an id is not used twice.
    seen = {id(skipped): skipped for skipped in skip}
    hashed = hashlib.sha256()
    queue = deque([root])
    while queue:
        value = queue.popleft()
        if isinstance(value, _PLAIN):
            hashed.update(repr(value).encode())
        elif id(value) not in seen and not isinstance(value, _IGNORED):
            seen[id(value)] = value
            if isinstance(value, Tensor):
                if id(value) not in compared:
                    hashed.update(whole_storage(value).cpu().numpy().data)
            elif isinstance(value, np.ndarray | np.generic):
                hashed.update(value.tobytes())
                queue.append(value.base)
            elif isinstance(value, BytesIO | memoryview):
                hashed.update(value.getvalue() if isinstance(value, BytesIO) else value.tobytes())
            else:
                queue.extend(_parts(value))
            queue.extend(getattr(value, "__dict__", {}).items())
    return hashed.hexdigest()
