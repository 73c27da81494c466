"""Chooses, once, between a model in this process and a server."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vestige.core.backend import BACKENDS, Backend
from vestige.core.renderer import Renderer
from vestige.servers.backend import HttpBackend
from vestige.store.settings import Settings


def opener(settings: Settings, renderer: Renderer, model: Any = None) -> tuple[int | None, Callable[[], Backend]]:
    """The context limit, if it is known without loading weights, and a function that loads them or connects."""
    if settings.server:
        return None, partial(HttpBackend, settings, renderer)
    entry = BACKENDS[settings.backend]
    return entry.load().context_limit_of(settings, model), partial(entry.open, settings, renderer, model)
