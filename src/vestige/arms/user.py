"""A user's redaction as an arm."""

import importlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vestige.arms.reading import Reading
from vestige.arms.request import Request
from vestige.engine.cache import Slot
from vestige.engine.state import State
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.study.materials import source_file

Function = Callable[[Request], Any]


def _failure(what: str, error: BaseException) -> VestigeError:
    """The user's own frames and error, without ours above them."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    shown = [frame for frame in frames if "<frozen" not in frame.filename and "/vestige/arms/" not in frame.filename]
    told = "".join(traceback.format_list(shown) + traceback.format_exception_only(error))
    return VestigeError(f"{what} raised:\n{told.rstrip()}")


def _deepest(tensors: dict[Slot, Tensor]) -> list[Tensor]:
    """What depends on all that was read: the last linear state, and the last attention layer's newest row."""
    last = {slot.is_linear: tensor for slot, tensor in tensors.items()}
    return [tensor if is_linear else tensor[:, :, -1:] for is_linear, tensor in last.items()]


@dataclass(frozen=True)
class Redaction:
    name: str
    redact: Function
    prepare: Function | None

    @staticmethod
    def of(name: str, redact: Function) -> "Redaction":
        """`prepare` is an attribute of the callable or of its object, or else stands beside it in its module."""
        inner = redact
        while isinstance(inner, partial):
            inner = inner.func
        for owner in (redact, inner, getattr(inner, "__self__", None)):
            if prepare := getattr(owner, "prepare", None):
                return Redaction(name, redact, prepare)
        beside = getattr(inspect.unwrap(inner), "__globals__", {}).get("prepare")
        takes_request = callable(beside) and len(inspect.signature(beside).parameters) == 1
        return Redaction(name, redact, beside if takes_request else None)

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
        found = Redaction.of(name, names[function])
        return replace(found, prepare=found.prepare or names.get("prepare"))

    def _call(self, function: Function, request: Request) -> Any:
        try:
            with torch.no_grad():
                return function(request)
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:
            part = "the redaction" if function is self.redact else "`prepare` of the redaction"
            raise _failure(f"{part} {self.name}", error) from error

    def _left(self, request: Request) -> State:
        try:
            # Copied at once: the redaction may write the next item into the same buffers.
            return State.stack([request._as_state()])
        except VestigeError as error:
            raise VestigeError(f"the redaction {self.name} left a broken cache: {error}") from error

    def _request(self, reading: Reading, row: int) -> Request:
        host, passage, tail = reading.reader.host, reading.passages[row], reading.tails[row]
        ids = passage.prefix + passage.span + tail
        if not self.prepare:
            cache = host.layout.assemble(reading.visible.export(row, host.layout), len(ids))
            return Request(host, cache, ids, passage.place)
        # The span is read into the cache that `prepare` saw, or a checkpoint that is no copy would pass as erased.
        cache = host.layout.assemble(reading.before.export(row, host.layout), len(passage.prefix))
        early = Request(host, cache, passage.prefix, passage.place)
        saved = self._call(self.prepare, early)
        self._left(early)
        for start, tokens in ((passage.place.start, passage.span), (passage.place.stop, tail)):
            if tokens:
                host.feed(tokens, start, early.cache)
        return Request(host, early.cache, ids, passage.place, saved)

    def _require_fresh(self, left: State, reading: Reading, original: Reading) -> None:
        """A redaction that hands a twin the original's state again would make them identical, and so `erased`."""
        layout = reading.reader.host.layout
        for row in range(len(left)):
            ends = (_deepest(state.export(row, layout)) for state in (left, original.visible, reading.visible))
            if any(
                torch.equal(out, first) and not torch.equal(out, own) for out, first, own in zip(*ends, strict=True)
            ):
                raise VestigeError(
                    f"the redaction {self.name} returned state from an earlier call, which had read another span. "
                    "Twins cannot judge one that reuses results: turn that off for the audit"
                )

    def build(self, reading: Reading) -> State:
        states = []
        for row in range(len(reading.passages)):
            request = self._request(reading, row)
            if (returned := self._call(self.redact, request)) is not None:
                request.cache = returned
            states.append(self._left(request))
        left = State.stack(states)
        if reading.original and not self.prepare:
            self._require_fresh(left, reading, reading.original)
        return left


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
