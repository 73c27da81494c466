"""A user's redaction as an arm."""

import importlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vestige.arms.reading import Reading
from vestige.arms.request import Request
from vestige.engine.cache import tensors_of
from vestige.engine.state import State
from vestige.engine.storage import reachable_tensors
from vestige.errors import RedactionError, VestigeError
from vestige.files import digest
from vestige.study.materials import source_file

Function = Callable[[Request], Any]


def _failure(what: str, error: BaseException) -> RedactionError:
    """The user's own frames and error, without ours above them."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    shown = [frame for frame in frames if "<frozen" not in frame.filename and "/vestige/arms/" not in frame.filename]
    told = "".join(traceback.format_list(shown) + traceback.format_exception_only(error))
    return RedactionError(f"{what} raised:\n{told.rstrip()}")


@contextmanager
def _recorded_calls(model: Any) -> Iterator[list[list[int]]]:
    """The token ids that reach the model's embedding, whichever way the model is called."""
    calls: list[list[int]] = []

    def record(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        ids = torch.atleast_2d(next(iter((*args, *kwargs.values()))))
        calls.append(ids[0].flatten().tolist())

    with model.get_input_embeddings().register_forward_pre_hook(record, with_kwargs=True):
        yield calls


def _shares_memory(saved: object, request: Request) -> bool:
    live = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(request.cache).values() if tensor.numel()}
    held = reachable_tensors(saved, [request.model, request._host])
    return any(tensor.untyped_storage().data_ptr() in live for tensor in held if tensor.layout == torch.strided)


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True


@dataclass(frozen=True)
class Redaction:
    name: str
    redact: Function
    prepare: Function | None

    @staticmethod
    def of(name: str, redact: Function, loaded_from: dict[str, Any] | None = None) -> "Redaction":
        """`prepare` is an attribute of the callable or of its object, or else stands beside it in its module."""
        inner = redact
        while isinstance(inner, partial):
            inner = inner.func
        for owner in (redact, inner, getattr(inner, "__self__", None)):
            # `redact.prepare = None` says that the one in its module is another's.
            if owner is not None and hasattr(owner, "prepare"):
                return Redaction(name, redact, owner.prepare)
        for names in (getattr(inspect.unwrap(inner), "__globals__", {}), loaded_from or {}):
            if _takes_one_argument(names.get("prepare")):
                return Redaction(name, redact, names["prepare"])
        return Redaction(name, redact, None)

    @staticmethod
    def load(name: str) -> "Redaction":
        source, _, function = name.rpartition(":")
        path = source_file(name)
        if source.endswith(".py") and str(path.parent.resolve()) not in sys.path:
            sys.path.append(str(path.parent.resolve()))
        try:
            names = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
        except (Exception, SystemExit) as error:
            raise _failure(f"loading {source}", error) from error
        if not callable(names.get(function)):
            raise VestigeError(f"{source} has no function {function!r}")
        return Redaction.of(name, names[function], names)

    def _call(self, function: Function, request: Request) -> Any:
        try:
            with torch.no_grad():
                return function(request)
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:
            what = f"the redaction {self.name}"
            if function is not self.redact:
                what = f"{self.locate_prepare()}, taken as the `prepare` of {what},"
            raise _failure(what, error) from error

    def _left(self, request: Request) -> State:
        try:
            # Copied at once: the redaction may write the next item into the same buffers.
            return State.stack([request._as_state()])
        except VestigeError as error:
            raise RedactionError(f"the redaction {self.name} left a broken cache: {error}") from error

    def _redact_one(self, reading: Reading, row: int) -> State:
        host, passage = reading.reader.host, reading.passages[row]
        ids = passage.prefix + passage.span + reading.tails[row]
        saved, saved_is_live = None, False
        prepared: list[list[int]] = []
        if self.prepare:
            cache = host.layout.assemble(reading.before.export(row, host.layout), len(passage.prefix))
            early = Request(host, cache, passage.prefix, passage.place)
            with _recorded_calls(host.model) as prepared:
                saved = self._call(self.prepare, early)
            self._left(early)
            # Into the cache that `prepare` saw, or a checkpoint that is no copy would pass as erased.
            cache = early.cache
            host.feed(ids[passage.place.start :], passage.place.start, cache)
            saved_is_live = _shares_memory(saved, early)
        else:
            cache = host.layout.assemble(reading.visible.export(row, host.layout), len(ids))

        request = Request(host, cache, ids, passage.place, saved)
        with _recorded_calls(host.model) as calls:
            returned = self._call(self.redact, request)
        if returned is not None:
            request.cache = returned
        left = self._left(request)
        return replace(left, traces=(replace(left.trace(0), calls=prepared + calls, saved_is_live=saved_is_live),))

    def build(self, reading: Reading) -> State:
        return State.stack([self._redact_one(reading, row) for row in range(len(reading.passages))])

    def locate_prepare(self) -> str:
        """Its name, and its file and line where those are known."""
        function = inspect.unwrap(getattr(self.prepare, "func", self.prepare))  # type: ignore[arg-type]
        name = getattr(function, "__qualname__", type(function).__name__)
        code = getattr(function, "__code__", None)
        return f"{name} ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else name


def describe(function: Function) -> tuple[str, str]:
    """A name for a callable's rows, and a hash of its source and the plain values that it is bound to."""
    bound: list[object] = []
    while isinstance(function, partial):
        bound += [*function.args, *function.keywords.values()]
        function = function.func
    defined = function if inspect.isroutine(function) else type(function)
    bound += [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    bound += getattr(getattr(function, "__self__", function), "__dict__", {}).values()
    code = getattr(defined, "__code__", None)
    try:
        source = inspect.getsource(inspect.getmodule(defined) or defined)
    except (OSError, TypeError):  # Typed at a prompt: the bytecode is all there is.
        source = ""
    compiled = [code.co_code.hex(), code.co_names] if code else []
    plain = [value for value in (*bound, *(code.co_consts if code else ())) if isinstance(value, str | int | float)]
    name = defined.__name__ if defined.__name__.isidentifier() else "function"
    return f"{defined.__module__}:{name}", digest([source, compiled, plain])
