"""Finds what an object holds beyond the tensors that the model reads: the storage behind views, and stashes."""

import hashlib
import types
from collections import deque
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

_CODE = (type, types.ModuleType, torch.nn.Module)
_PLAIN = (str, bytes, bytearray, int, float, complex, range, torch.dtype, torch.device, type(None))


def whole_storage(tensor: Tensor) -> Tensor:
    """Every byte of the storage that `tensor` views, sharing its memory."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def remainder(root: object, read: Iterable[Tensor], skip: Iterable[object] = ()) -> str:
    """A digest of all that can be reached from `root`, but for tensors in `read` that fill their storage."""
    compared = {
        id(tensor)
        for tensor in read
        if tensor.untyped_storage().nbytes() == tensor.nbytes and 0 not in tensor.stride()
    }
    # Visited objects are kept alive, so that an id is not used twice.
    seen = {id(skipped): skipped for skipped in skip}
    hashed = hashlib.sha256()
    queue = deque([root])
    while queue:
        value = queue.popleft()
        if isinstance(value, _PLAIN):
            hashed.update(repr(value).encode())
        elif id(value) not in seen and not isinstance(value, _CODE):
            seen[id(value)] = value
            if isinstance(value, Tensor):
                if id(value) not in compared:
                    hashed.update(whole_storage(value).cpu().numpy().data)
            elif isinstance(value, np.ndarray | np.generic):
                hashed.update(value.tobytes())
                queue.append(value.base)
            elif isinstance(value, dict):
                queue.extend(value.items())
            elif isinstance(value, list | tuple | set | frozenset | deque):
                queue.extend(value)
            elif isinstance(value, types.FunctionType):
                queue.extend([value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())])
            queue.extend(getattr(value, "__dict__", {}).items())
    return hashed.hexdigest()
