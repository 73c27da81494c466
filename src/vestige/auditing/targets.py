"""What is audited: a model in this process, or a server. `target_of` chooses, and no other part of an audit asks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from vestige.core.arm import is_function
from vestige.core.backend import BACKENDS, Backend
from vestige.core.renderer import Renderer
from vestige.errors import VestigeError
from vestige.probes.cached import CACHED
from vestige.store.records import Manifest, Row, Setup
from vestige.store.settings import Settings

Remeasure = Callable[[], list[tuple[Row, Row | None]]]
"""Measures a few finished items again. It gives their stored rows, each with its new one."""

_CANARY_NATS, _CLEAR_NATS, _REUSE_TOKENS = 0.5, 1.0, 8
"""Above what batching does to a server's scores, and what a random opening does to its reuse."""
_SCORED_TOKENS = 20
"""About as many as a candidate's score is summed over."""


@dataclass(frozen=True)
class AuditTarget(ABC):
    settings: Settings
    model: Any = None
    """If it is loaded already."""
    first_step: ClassVar[str]
    """What the user waits for while it opens."""

    def context_limit(self) -> int | None:
        """If it is known without loading weights or connecting."""
        return None

    @abstractmethod
    def open(self, renderer: Renderer) -> Backend: ...

    @abstractmethod
    def unhashed(self, stored: Manifest) -> str | None:
        """What could have changed since a stored run without changing any of its hashes."""

    @abstractmethod
    def change_since(self, stored: Manifest, rows: list[Row], setup: Setup, again: Remeasure) -> str | None:
        """How that has changed, as far as a few rows can show."""


def _differing(row: Row) -> set[str]:
    return {name for name, difference in (row.twins or {}).items() if not difference.identical}


def _redacts_alike(old: Row, new: Row | None, tolerance: float) -> bool:
    if new is None:
        return False
    if old.twins is None or new.twins is None:
        scores = zip(old.logprobs or (), new.logprobs or (), strict=True)
        return all(abs((a or 0) - (b or 0)) <= _SCORED_TOKENS * tolerance for a, b in scores)
    return _differing(old) == _differing(new)


class LocalModel(AuditTarget):
    first_step = "Loading the model and running the self-checks"

    def context_limit(self) -> int | None:
        limit: int | None = BACKENDS[self.settings.backend].load().context_limit_of(self.settings, self.model)
        return limit

    def open(self, renderer: Renderer) -> Backend:
        backend: Backend = BACKENDS[self.settings.backend].open(self.settings, renderer, self.model)
        return backend

    def unhashed(self, stored: Manifest) -> str | None:
        return "code that the redaction uses" if any(map(is_function, stored.arms)) else None

    def change_since(self, stored: Manifest, rows: list[Row], setup: Setup, again: Remeasure) -> str | None:
        # One that is not deterministic cannot be checked this way, and cannot be `erased` either.
        erratic = {row.arm for row in rows if "repeat" in _differing(row)}
        for old, new in again():
            if is_function(old.arm) and old.arm not in erratic and not _redacts_alike(old, new, setup.tolerance):
                return f"{old.arm} no longer gives the same rows"
        return None


def _serves_alike(old: Row, new: Row | None) -> bool:
    """Openings are random, so only the path through the cache and a clear dependence can be compared."""
    if new is None or not (old.exercised and new.exercised) or old.probe == CACHED.name:
        return True
    reuses = old.arm in ("edit", "shift") and old.prompt_tokens == new.prompt_tokens
    if reuses and abs((old.reused or 0) - (new.reused or 0)) > _REUSE_TOKENS:
        return False
    if old.twins is None or new.twins is None:
        return True
    less, more = sorted(twins["scrambled"].logits for twins in (old.twins, new.twins))
    return more <= max(_CLEAR_NATS, 10 * less, 10 * old.twins["repeat"].logits, 10 * new.twins["repeat"].logits)


class LiveServer(AuditTarget):
    first_step = "Checking the server"

    def open(self, renderer: Renderer) -> Backend:
        from vestige.servers.backend import HttpBackend

        return HttpBackend(self.settings, renderer)

    def unhashed(self, stored: Manifest) -> str:
        return "the server"

    def change_since(self, stored: Manifest, rows: list[Row], setup: Setup, again: Remeasure) -> str | None:
        if any(abs(old - new) > _CANARY_NATS for old, new in zip(stored.canary, setup.canary, strict=False)):
            return "the server scores a fixed prompt differently, so its model has changed"
        return None if all(_serves_alike(*pair) for pair in again()) else "the server uses its cache differently"


def target_of(settings: Settings, model: Any = None) -> AuditTarget:
    if not settings.server:
        return LocalModel(settings, model)
    if model is not None:
        raise VestigeError("give a server or a loaded model, not both")
    return LiveServer(settings)
