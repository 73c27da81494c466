"""Walks all that can be reached from a Python object, and says what each value holds."""

import copyreg
import gc
import hashlib
import logging
import pickle
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import torch
from torch import Tensor

_SCALARS = (str, bytes, bool, int, float, complex, type(None), UUID, date, datetime, time, timedelta)
_CONSTANTS = (range, torch.dtype, torch.device, torch.layout, np.dtype, types.EllipsisType, types.NotImplementedType)
_SEEN_BY_THE_COLLECTOR: tuple[type, ...] = (
    *(object, list, tuple, dict, set, frozenset, deque, OrderedDict, defaultdict, slice, partial, property),
    *(types.SimpleNamespace, types.CellType, types.MethodType, types.MappingProxyType, types.GeneratorType),
    *(staticmethod, classmethod, type({}.keys()), type({}.values()), type({}.items())),
)
"""Types written in C that hold nothing but references to other objects."""
_WITHOUT_DATA = (type(threading.Lock()), type(threading.RLock()), torch.Stream, torch.cuda.Stream, torch.cuda.Event)
_LIBRARIES = sys.stdlib_module_names | {"torch", "transformers", "numpy", "mlx", "mlx_lm", "vestige"}
_IS_IMMUTABLE, _IS_ON_THE_HEAP = 1 << 8, 1 << 9
_LONGEST_KEY = 32

Children = list[tuple[str, object]]


class Found(NamedTuple):
    name: str
    """The path to it, such as `layers[3].notes[0]`."""
    value: object
    """`...` for an object that was met before, or is skipped."""
    content: bytes | None
    """Its type and what it holds itself, apart from an array's memory. None if that cannot be read."""


def is_scalar(value: object) -> bool:
    if isinstance(value, Enum):
        return is_scalar(value.value) and all(name.startswith("_") for name in vars(value))
    return type(value) in _SCALARS or isinstance(value, np.number | np.bool_ | np.datetime64 | PurePath)


def _hashed(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _c_base(kind: type) -> type:
    """The nearest class that is not written in Python, and so may hold data that no attribute shows."""
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & _IS_IMMUTABLE
        or not base.__flags__ & _IS_ON_THE_HEAP
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def _numbered(values: Iterable[object]) -> Children:
    return [(f"[{index}]", value) for index, value in enumerate(values)]


def _items(mapping: dict[Any, Any]) -> Children:
    """A key that is no plain name may be somebody's text, or a random id, so its value goes by its place."""
    children: Children = []
    for index, (key, value) in enumerate(dict.items(mapping)):
        is_name = isinstance(key, str) and key.replace("_", "").isalpha() and len(key) <= _LONGEST_KEY
        children += [(f".keys()[{index}]", key), (f"[{key!r}]" if is_name else f".values()[{index}]", value)]
    return children


def _class_data(kind: type) -> Children:
    """What an instance finds on its class. A library's classes are the same for every context."""
    return [
        (f".{name}", value)
        for base in kind.__mro__
        if str(base.__module__).partition(".")[0] not in _LIBRARIES
        for name, value in vars(base).items()
        if not name.startswith(("__", "_abc_")) and not hasattr(value, "__get__")
    ]


def _tensor_parts(tensor: Tensor) -> tuple[object, Children] | None:
    if tensor.grad_fn is not None:  # The graph keeps the inputs, out of reach.
        return None
    if hasattr(tensor, "__tensor_flatten__") or tensor.is_meta:  # A wrapper's own tensors are attributes.
        return tuple(tensor.shape), []
    if tensor.layout != torch.strided:
        return str(tensor.layout), [(".to_dense()", tensor.to_dense())]
    view = str(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return view, [(".grad", tensor.grad)] * (tensor.grad is not None)


def _parts(value: Any) -> tuple[object, Children] | None:
    """What a value holds itself, and what it refers to beside its attributes. None if that cannot be told."""
    if isinstance(value, Tensor):
        return _tensor_parts(value)
    if isinstance(value, torch.UntypedStorage):
        return None, [("", torch.empty(0, dtype=torch.uint8, device=value.device).set_(value))]
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            return value.shape, [("", value.tolist())]
        return (value.shape, str(value.dtype), _hashed(value.tobytes())), [(".base", value.base)]
    if isinstance(value, memoryview):
        return _hashed(value.tobytes()), [(".obj", value.obj)]
    if isinstance(value, types.FunctionType):  # Not its globals, which reach the whole process.
        names = ("__defaults__", "__kwdefaults__", "__closure__", "__code__")
        return value.__qualname__, [(f".{name}", getattr(value, name)) for name in names]
    if isinstance(value, types.CodeType):
        return (value.co_code, value.co_names), [(".co_consts", value.co_consts)]
    if isinstance(value, types.BuiltinFunctionType):
        return value.__qualname__, [(".__self__", value.__self__)]
    if isinstance(value, weakref.ref):
        return None, [("()", value())]
    if isinstance(value, _WITHOUT_DATA):
        return None, []
    return _parts_of_any_object(value)


def _parts_of_any_object(value: Any) -> tuple[object, Children] | None:
    attributes = getattr(value, "__dict__", None)  # Python makes it on first use, and reports other children till then.
    children = _items(value) if isinstance(value, dict) else _numbered(value if type(value) in (list, tuple) else ())
    named = {id(attributes), id(type(value)), *(id(child) for _, child in children)}
    children += _numbered(child for child in gc.get_referents(value) if id(child) not in named)
    base: Any = _c_base(type(value))
    if base in _SEEN_BY_THE_COLLECTOR or isinstance(value, types.ModuleType):
        return None, children
    try:
        reduce = copyreg.dispatch_table.get(base)
        state = reduce(value) if reduce else base.__reduce_ex__(value, 4)
    except Exception:  # Each type refuses in a way of its own.
        return None
    return None, [*children, ("", state)]


def _global_name(value: object) -> str | None:
    """Modules and loggers belong to the process, and reach all of it."""
    if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
        return value.__name__
    return value.name if isinstance(value, logging.Logger) else None


class Walk:
    """Visits each object once, over any number of roots. `is_array` tells the arrays of an engine other than torch.

    To leave out an object's attributes, skip its `__dict__`.
    """

    def __init__(self, skip: Iterable[object] = (), is_array: Callable[[object], bool] = lambda value: False) -> None:
        # The objects are kept alive, so that no id is used twice.
        self._seen: dict[int, tuple[str, object]] = {id(one): ("", one) for one in skip}
        self._is_array = is_array

    def _opened(self, path: str, value: Any) -> tuple[object, Children] | None:
        if is_scalar(value) or isinstance(value, _CONSTANTS):
            return _hashed(pickle.dumps(value)) if type(value) in (int, float, bytes) else repr(value), []
        if name := _global_name(value):
            return name, []
        if type(value) not in (tuple, frozenset):  # Whether equal ones are the same object is chance.
            self._seen[id(value)] = path, value
        if isinstance(value, type):
            return value.__qualname__, _class_data(value)
        if self._is_array(value):
            return (tuple(value.shape), str(value.dtype)), []
        if (parts := _parts(value)) is None:
            return None
        own = getattr(value, "__dict__", {})
        attributes = [] if id(own) in self._seen else [(f".{name}", one) for name, one in own.items()]
        return (parts[0], [name for name, _ in attributes]), [*parts[1], *attributes, *_class_data(type(value))]

    def of(self, name: str, root: object) -> Iterator[Found]:
        queue = deque([(name, root)])
        while queue:
            name, value = queue.popleft()
            if known := self._seen.get(id(value)):
                yield Found(name, ..., f"the same as {known[0]}".encode())
            elif opened := self._opened(name, value):
                own, children = opened
                yield Found(name, value, repr((type(value).__qualname__, own, len(children))).encode())
                queue.extend((name + step, child) for step, child in children)
            else:
                yield Found(name, value, None)

    def objects(self, root: object) -> Iterator[object]:
        """Quicker than `of`: without scalars, names or contents."""
        stack = [root]
        while stack:
            if id(value := stack.pop()) not in self._seen:
                yield value
                _, children = self._opened("", value) or (None, [])
                stack += [child for _, child in children if type(child) not in _SCALARS]
