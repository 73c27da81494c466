"""What an audit asks of a server alone. A server takes requests and holds its own state."""

from abc import abstractmethod
from dataclasses import dataclass

from vestige.core.backend import Backend, Prefill, Reply
from vestige.core.rendered import Passage


@dataclass(frozen=True)
class ServerContext:
    """A server holds nothing for us, so a context says which requests make it. They are sent for each question."""

    scenario: str
    passage: Passage
    prompt: tuple[int, ...] = ()


def after_scenario(scenario: str, prefill: Prefill) -> list[ServerContext]:
    return [ServerContext(scenario, passage) for passage in prefill.passages]


class ServerBackend(Backend):
    is_batched, errors_may_pass, noun = False, True, "a server"

    @abstractmethod
    def still_cached(self, context: ServerContext) -> Reply:
        """Whether the spans are reused when they are sent again."""

    @abstractmethod
    def compare_with_cold(self, context: ServerContext) -> Reply | None:
        """How far its answers are from those without the cache. None if they cannot be compared."""
