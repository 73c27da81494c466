"""`Backend`: what the probes of answers need, from a model in this process or from a server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NoReturn

from vestige.core.function import UserFunction
from vestige.core.registry import Registry
from vestige.core.rendered import Passage, RenderedItem
from vestige.core.renderer import Renderer
from vestige.core.state import Remainder, Slot
from vestige.errors import VestigeError
from vestige.store.records import Difference, Setup
from vestige.store.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

Tokens = Sequence[int]
Contexts = Any
"""A batch of prefilled contexts, one for each passage. Only the backend that made it looks inside."""
FirstLayerStates = Callable[[list[list[int]]], Iterator["Tensor"]]
"""From texts to the recurrent state of layer 0 after each, a batch at a time."""


class Need(StrEnum):
    """What an arm or a probe can ask of a backend and its model. The values are for error messages."""

    KV = "KV entries"
    LINEAR = "linear state"
    CONV = "convolution state"
    RECURRENT = "recurrent state"
    SCORES = "scores of candidates"
    SAMPLING = "sampled answers"
    TWINS = "requests that share no cache"
    STATE = "access to the cache"
    TENSORS = "state that the engine can split by layer"
    SPLICING = "the transformers backend"
    SERVER = "a server"
    SLOTS = "a server that answers two requests at once"
    SAVED_SLOTS = "llama-server with --slot-dir"
    DRAFTS = "the rank probe, and a llama-server that drafts from n-grams"
    NAMING = "naming with --scenario, since it disturbs the server"
    DEDICATED = "--dedicated, since it overwrites a slot"
    SHIFT = "llama-server, the only one that shifts its context"
    FLUSH = "a server whose cache can be flushed"


KINDS_OF_STATE = frozenset({Need.KV, Need.LINEAR, Need.CONV, Need.RECURRENT})


@dataclass(frozen=True)
class Sampling:
    temperature: float
    seeds: list[int]
    """One for each context."""


@dataclass(frozen=True)
class Reply:
    """What one context gave: text, scores or a comparison with its twins."""

    text: str = ""
    scores: list[float] = field(default_factory=list)
    twins: dict[str, Difference] = field(default_factory=dict)
    remainders: dict[str, Remainder] = field(default_factory=dict)
    """Beside `twins`: what the context and each twin hold that the model does not read."""
    finite: bool = True
    usage: dict[str, Any] = field(default_factory=dict)
    """What a server said about its cache, as fields of a row."""


@dataclass(frozen=True)
class Workload:
    """What one item needs at once, to size batches by."""

    arms: int
    held_contexts: int
    forked_contexts: int
    longest: int
    """Tokens in the longest context."""
    items: int | None = None
    """How many there are in all."""
    short_contexts: int = 0
    """How many of the held contexts end before the filler."""
    filler: int = 0
    """Tokens of it in the longest context."""


@dataclass(frozen=True)
class Pace:
    """How fast a model runs, to estimate the length of a run by."""

    call_seconds: float
    """For a forward call on one token."""
    token_seconds: float
    """For each token of a large call."""
    batch: int
    """Items that share their calls."""


class Prefill(ABC):
    """A batch of passages, and the contexts that arms make of them. Results are shared: never change one in place.

    Each method but the first two is there only if the backend has what its docstring names.
    """

    def __init__(self, passages: list[Passage], original: "Prefill | None" = None) -> None:
        self.passages = passages
        """Each may grow at its end, for a longer distance. Prefilling then goes on from where it stopped."""
        self.original = original
        """For twins, the planted passages. All that never read a span is shared with those."""

    def _unable(self) -> NoReturn:
        raise VestigeError("this backend cannot run the arm")

    @abstractmethod
    def visible(self) -> Contexts:
        """Everything prefilled."""

    @abstractmethod
    def deleted(self) -> Contexts:
        """Prefilled without the spans and echoes, positions closed up."""

    def rewritten(self, passages: list[Passage]) -> Contexts:
        """Other passages in the place of these, prefilled from nothing. Needs STATE."""
        self._unable()

    def evicted(self) -> Contexts:
        """`visible` without the spans' KV entries. Needs STATE."""
        self._unable()

    def redacted(self, redaction: UserFunction) -> Contexts:
        """Everything prefilled, and each context then handed to a function as a `Request`. Needs STATE."""
        self._unable()

    def masked(self, layers: Collection[int] | None = None, shift: int = 0) -> Contexts:
        """No token after a span attends to it in these layers. `shift` moves both its ends. Needs SPLICING."""
        self._unable()

    def shifted(self) -> Contexts:
        """`evicted`, with later keys rotated back so that positions close up. Needs SPLICING."""
        self._unable()

    def unwritten(self) -> Contexts:
        """Linear state is put back after each span to what it was before it. Needs SPLICING."""
        self._unable()

    def spliced(
        self, base: Contexts, donor: Contexts, where: Callable[[Slot], bool] = lambda slot: True, share: float = 1.0
    ) -> Contexts:
        """`base`, with the chosen linear state moved by `share` of the way to the donor's. Needs SPLICING."""
        self._unable()


class Backend(ABC):
    context_limit: int | None = None
    abilities: frozenset[Need] = frozenset()
    """Known once it has started."""
    is_batched = True
    """False where every context costs a request of its own."""
    errors_may_pass = False
    """Whether a run that has failed is worth resuming as it is, as after a lost connection."""
    noun = "this backend"
    """What messages call it."""

    def __init__(self, settings: Settings, renderer: Renderer) -> None:
        self.settings, self.renderer = settings, renderer

    @abstractmethod
    def start(self, items: list[RenderedItem]) -> Setup:
        """Run the self-checks, or reach the server."""

    def close(self) -> None:  # noqa: B027
        """Let go of connections."""

    @abstractmethod
    def prefill(self, passages: list[Passage], original: Prefill | None = None) -> Prefill: ...

    @abstractmethod
    def fork(self, batches: list[Contexts], chosen: list[int], prompts: list[Tokens]) -> Contexts:
        """Copy the `chosen` contexts of each batch into one batch, and prefill a prompt on each copy."""

    @abstractmethod
    def generate(self, forked: Contexts, limit: int, sampling: Sampling | None = None) -> list[Reply]:
        """Each context's answer, greedy by default. `forked` cannot be used again."""

    @abstractmethod
    def score(self, forked: Contexts, leads: list[Tokens], candidates: Sequence[Sequence[Tokens]]) -> list[Reply]:
        """Each candidate's summed log-probability after the context's lead-in. Needs SCORES."""

    @abstractmethod
    def compare_twins(
        self, contexts: Contexts, twins_by_name: dict[str, Callable[[], Contexts]], items: list[RenderedItem]
    ) -> list[Reply | None]:
        """How each context differs from its twins, which are made on demand. None where that cannot be told."""

    def write(self, prompts: list[list[int]]) -> list[str]:
        """A greedy reply to each whole prompt, for the turns that an item leaves to the model."""
        raise VestigeError("this backend cannot generate a turn of an item")

    def pace(self) -> Pace | None:
        """Timed on the spot, after `plan_batches`. None if it cannot be told."""
        return None

    def plan_batches(self, work: Workload) -> None:  # noqa: B027
        """Size the batches."""

    @property
    def most_contexts(self) -> int:
        """How many contexts may be decoded together. Several questions that fit in that share their decode steps."""
        return 0

    def next_batch(self, waiting: list[RenderedItem], *, mixed: bool = False) -> int:
        """How many of the waiting items to measure together. With `mixed`, they are few and of many payloads."""
        return 1

    def schedule(self, arms: list[str], distances: list[int], batch: int) -> list[tuple[int, list[str]]]:
        """In which order distances and groups of arms are measured. A group's contexts share their calls."""
        return [(distance, [arm]) for distance in distances for arm in arms]

    def make_room(self, failed: int) -> None:
        """Use smaller batches, after one of `failed` items ran out of memory."""
        raise VestigeError("out of memory")


@dataclass(frozen=True)
class BackendEntry:
    """Names an engine for `--backend`, without importing it."""

    name: str
    description: str
    path: str
    """MODULE:CLASS of an `Engine`."""
    order: int = 100
    runner: str = "vestige.engine.backend:EngineBackend"
    """MODULE:CLASS of what runs an audit's contexts on it."""

    def load(self) -> Any:
        return resolve_name(self.path)

    def own_tokenizer(self, settings: Settings) -> Any:
        """The tokenizer in `settings.model`, if transformers cannot load it from there."""
        return None

    def open(self, settings: Settings, renderer: Renderer, model: Any = None) -> Any:
        """Load the model, unless one is given, and return its runner."""
        return resolve_name(self.runner)(settings, renderer, self.load().load(settings, model))


BACKENDS = Registry("backend", BackendEntry)
