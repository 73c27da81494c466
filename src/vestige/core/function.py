"""A user's own function: finding it and its `prepare`, and calling it so that a failure shows the user's frames."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from vestige.errors import OneSpanError, RedactionError, VestigeError
from vestige.files import digest

Function = Callable[[Any], Any]
_OWN_FOLDER = str(Path(__file__).parents[1])


def is_out_of_memory(error: BaseException) -> bool:
    said = str(error) if isinstance(error, RuntimeError) else ""
    return (
        isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in said
    )


def _failure(what: str, error: BaseException) -> RedactionError:
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if not frame.filename.startswith(("<frozen", _OWN_FOLDER))]
    # Of a library's frames only the one that raised, unless the user's own code is installed like a library.
    own = [frame for frame in shown[:-1] if "site-packages" not in frame.filename] or shown[:-1][:3]
    shown = own + shown[-1:]
    told = "".join(traceback.format_list(shown) + traceback.format_exception_only(error))
    cause: BaseException | None = error
    while cause and not isinstance(cause, OneSpanError):
        cause = cause.__context__
    return (OneSpanError if cause else RedactionError)(f"{what} raised:\n{told.rstrip()}")


def source_file(name: str) -> Path:
    """The file behind FILE.py:FUNC or MODULE:FUNC."""
    source = name.rpartition(":")[0]
    if source.endswith(".py"):
        return Path(source)
    # As `python -m` would, which a console script does not.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        spec = importlib.util.find_spec(source)
    except Exception as error:  # Finding a submodule runs the user's package.
        raise VestigeError(f"cannot import {source!r}: {type(error).__name__}: {error}") from error
    if spec is None or not spec.origin:
        raise VestigeError(f"there is no module {source!r}")
    return Path(spec.origin)


def _run_file(path: Path) -> ModuleType:
    """As a module that stays imported, so that its classes can be pickled. It shadows no other."""
    module = ModuleType(f"user_file_{digest(str(path.resolve()))[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def names_in(name: str) -> dict[str, Any]:
    """All that the file or module behind FILE.py:NAME or MODULE:NAME defines."""
    source, folder = name.rpartition(":")[0], str(source_file(name).parent.resolve())
    if source.endswith(".py") and folder not in sys.path:
        sys.path.append(folder)
    try:
        return vars(_run_file(Path(source)) if source.endswith(".py") else importlib.import_module(source))
    except (Exception, SystemExit) as error:
        raise _failure(f"loading {source}", error) from error


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True


@dataclass(frozen=True)
class UserFunction:
    name: str
    function: Function
    prepare: Function | None = None
    role: str = "redaction"
    """What errors call it."""

    @staticmethod
    def of(name: str, function: Function, loaded_from: dict[str, Any] | None = None) -> "UserFunction":
        """`prepare` is an attribute of the callable or of its object, or else stands beside it in its module."""
        inner = function
        while isinstance(inner, partial):
            inner = inner.func
        for owner in (function, inner, getattr(inner, "__self__", None)):
            # `redact.prepare = None` says that the one in its module is another's.
            if owner is not None and hasattr(owner, "prepare"):
                return UserFunction(name, function, owner.prepare)
        for names in (getattr(inspect.unwrap(inner), "__globals__", {}), loaded_from or {}):
            if _takes_one_argument(names.get("prepare")):
                return UserFunction(name, function, names["prepare"])
        return UserFunction(name, function)

    @staticmethod
    def load(name: str) -> "UserFunction":
        source, _, function = name.rpartition(":")
        names = names_in(name)
        if not callable(names.get(function)):
            raise VestigeError(f"{source} has no function {function!r}")
        return UserFunction.of(name, names[function], names)

    def locate_prepare(self) -> str:
        """Its name, and its file and line where those are known."""
        prepare: Any = getattr(self.prepare, "func", self.prepare)
        function = inspect.unwrap(prepare)
        name = getattr(function, "__qualname__", type(function).__name__)
        code = getattr(function, "__code__", None)
        return f"{name} ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else name

    def call(self, function: Function, argument: object) -> Any:
        """Call the function or its `prepare`. Running out of memory is the audit's to deal with."""
        try:
            return function(argument)
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            what = f"the {self.role} {self.name}"
            if function is not self.function:
                what = f"{self.locate_prepare()}, taken as the `prepare` of {what},"
            raise _failure(what, error) from error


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
