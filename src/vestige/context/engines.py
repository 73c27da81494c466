"""Finds the engine for the model that a `Context` is given."""

from typing import Any

from vestige.core.backend import BACKENDS
from vestige.engine.protocol import Engine
from vestige.store.settings import Settings


def engine_for(model: Any) -> Engine:
    """`model` is an `Engine`, or a model of the library that a backend is named after."""
    if isinstance(model, Engine):
        return model
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    name = next((name for name in BACKENDS if name.replace(".", "_") in libraries), Settings().backend)
    engine: Engine = BACKENDS[name].load().load(Settings(), model)
    return engine
