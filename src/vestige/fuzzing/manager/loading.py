"""Finds a manager's class, and loads the model for it."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from vestige.core.backend import BACKENDS
from vestige.core.function import names_in
from vestige.errors import VestigeError, unknown
from vestige.fuzzing.options import Options
from vestige.fuzzing.records import About
from vestige.fuzzing.target import Target
from vestige.store.settings import Settings, stored_arm_name
from vestige.store.withheld import without_folder
from vestige.study.study import make_study, require_no_loading_options

CONTEXT, LLAMA_CPP = "context", "llama.cpp"
_OF_THE_MODEL = {"model", "backend", "dtype", "device", "device_map", "revision", "trust_remote_code"}


def model_settings(options: Options) -> Settings:
    return make_study(None, options.model_dump(include=_OF_THE_MODEL))


def class_of(make: Any) -> Any:
    return make.func if isinstance(make, partial) else make


def _class_named(name: str) -> Any:
    source, _, wanted = name.rpartition(":")
    if not source or not wanted.isidentifier():
        raise VestigeError(f"cannot fuzz {name!r}: write FILE.py:CLASS, MODULE:CLASS, {CONTEXT} or {LLAMA_CPP}")
    names = names_in(name)
    if wanted not in names:
        classes = [key for key, value in names.items() if isinstance(value, type) and hasattr(value, "append")]
        raise VestigeError(f"{source}: {unknown('class', wanted, classes)}" if classes else f"{source} has no {wanted}")
    return names[wanted]


@contextmanager
def manager_target(options: Options, kind: Any, model: Any) -> Iterator[Target]:
    settings, built_in = model_settings(options), (options.target or "").lower()
    is_context, is_library = built_in == CONTEXT, built_in == LLAMA_CPP
    if is_library and settings.backend != LLAMA_CPP:
        raise VestigeError(f"`vestige fuzz {LLAMA_CPP}` needs --model FILE.gguf")
    if kind is None and not (is_context or is_library):
        kind = _class_named(options.target or "")
    if kind is not None and not isinstance(class_of(kind), type):
        raise VestigeError("give the cache manager's class, or a functools.partial of it: each play makes a new one")

    from vestige.backends.transformers.model.sdpa import without_cudnn_attention
    from vestige.engine.protocol import Engine
    from vestige.fuzzing.manager.context import ContextManager
    from vestige.fuzzing.manager.target import ManagerTarget, operations_of

    kind = ContextManager if is_context else kind
    if not is_library:
        operations_of(class_of(kind))  # Before a large model loads.
    backend, name = BACKENDS[settings.backend].load(), settings.model
    if model is not None:
        require_no_loading_options(dict(options))
        name = type(model.model).__name__ if isinstance(model, Engine) else backend.name_of(model)[0]
    with ExitStack() as stack:
        if getattr(model, "training", False):
            stack.callback(model.train)
        engine: Any = model if isinstance(model, Engine) else backend.load(settings, model)
        about = About(
            target=built_in if is_context or is_library else stored_arm_name(options.target or class_of(kind).__name__),
            model=without_folder(name),
            setup={"backend": settings.backend, "device": engine.info.device.type},
            operations=[],
        )
        # A manager in a reference cycle is collected after each play, which is quick only without all that is here now.
        gc.freeze()
        stack.callback(gc.unfreeze)
        stack.enter_context(without_cudnn_attention())  # As in an audit.
        if is_library:
            from vestige.fuzzing.manager.llama_cpp import library_target

            yield library_target(engine, settings.device != "cpu", about, options.max_context, stack)
        else:
            given = engine if is_context else None
            yield ManagerTarget(class_of(kind), kind, engine, about, options.max_context, given)
