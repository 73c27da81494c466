"""`Engine`: the few primitives that vestige needs from an inference library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from vestige.core.state import Remainder, Slot
from vestige.engine.storage import remainder
from vestige.files import digest
from vestige.store.records import Setup
from vestige.store.settings import Settings

Cache = Any
"""The engine's own cache of one sequence, as a user's redaction gets it."""
EmbeddingHook = Callable[[Tensor, Tensor], Tensor]
"""From a call's token ids and their embeddings, to the embeddings that the model is to use."""


@dataclass(frozen=True)
class ModelInfo:
    windows: dict[int, int | None]
    """Each attention layer, and its sliding window."""
    vocabulary: int
    dtype: torch.dtype
    context_limit: int | None = None
    device: torch.device = torch.device("cpu")
    """Where the torch tensors that the engine returns lie."""
    rounding_step: float = 0.0
    """If it is coarser than the dtype's, as with quantised weights or a quantised cache."""
    routes_tokens: bool = False
    """Whether rounding can send a token to another expert, or to other KV entries."""
    is_stepwise: bool = False
    """Whether a call that goes on from a cache can take only one token."""
    has_unsplit_kv: bool = False
    """Whether there are KV entries in state that `tensors` gives only as bytes. See `Editor.drop_positions`."""
    skips_positions: bool = True
    """Whether a call can begin at another position than the one after the cache's last."""

    @property
    def epsilon(self) -> float:
        return max(torch.finfo(self.dtype).eps, self.rounding_step)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class Engine(ABC):
    """A loaded model. Write the abstract methods; the others have defaults that are derived from those."""

    model: Any
    """The library's own model, as a user's redaction gets it."""
    info: ModelInfo
    version = ""
    """Of the library. A saved `Context` of another version is prefilled again, since the state's layout may differ."""
    stored_dtype: str | None = None
    """The dtype of the checkpoint that the model was loaded from."""

    @classmethod
    @abstractmethod
    def load(cls, settings: Settings, model: Any = None) -> Self:
        """Load `settings.model`, unless a loaded `model` is given."""

    @abstractmethod
    def empty(self) -> Cache:
        """A cache that has read nothing."""

    @abstractmethod
    def extend(self, cache: Cache, tokens: Sequence[int], position: int | None, *, every: bool = False) -> Tensor:
        """Read `tokens` into `cache`, the first at `position`. That is None only if `position_of` gives one.

        Returns the logits after the last token, or after `every` one, as [tokens, vocabulary].
        """

    @abstractmethod
    def tensors(self, cache: Cache) -> dict[Slot, Tensor]:
        """All that the next token can read, with every slot there even if the cache is empty.

        Keys and values are [1, heads, entries, size], oldest first. Raises `VestigeError` on what is no such cache.
        """

    @abstractmethod
    def assemble(self, tensors: dict[Slot, Tensor], position: int) -> Cache:
        """A cache that holds these tensors and nothing else, and whose next token has this position."""

    @abstractmethod
    def forward(self, tokens: list[int]) -> Tensor:
        """The logits after each token, with no cache. Everything is checked against this, so share no code with it."""

    @abstractmethod
    def hook_embedding(self, hook: EmbeddingHook) -> AbstractContextManager[object]:
        """While it is open, every call of the model passes its embeddings through `hook`.

        If the library hides its embeddings, pass anything in their place, and feed NaN wherever that comes back.
        """

    @abstractmethod
    def fingerprint(self) -> str:
        """Tells models apart by their weights."""

    def fork(self, cache: Cache) -> Cache:
        """A copy that shares nothing that a call would change."""
        return deepcopy(cache, {id(self.model): self.model})

    def stop_tokens(self) -> set[int]:
        """Those that end a reply, beside the tokenizer's own."""
        return set()

    def describe(self, settings: Settings, tokenizer: Any) -> Setup:
        """What identifies the model and the library in a run folder."""
        fingerprint = digest([self.fingerprint(), tokenizer.get_vocab(), tokenizer.chat_template])
        return Setup(model=settings.model, fingerprint=fingerprint, kernels={"device": self.info.device.type})

    @classmethod
    def context_limit_of(cls, settings: Settings, model: Any = None) -> int | None:
        """Without loading the weights, so that text which is too long is refused at once."""
        return None

    @classmethod
    def tokenizer_of(cls, given: Any) -> Any:
        """The transformers tokenizer inside a loaded one, if the library wraps it."""
        return given

    @classmethod
    def name_of(cls, model: Any) -> tuple[str, str]:
        """A loaded model's name and dtype."""
        return type(model).__name__, cls.load(Settings(), model).info.dtype_name

    @cached_property
    def blank(self) -> dict[Slot, Tensor]:
        """The tensors of an empty cache. Do not change them."""
        return self.tensors(self.empty())

    @cached_property
    def editor(self) -> "Editor":
        return Editor(self)

    def position_of(self, cache: Cache) -> int | None:
        """The next token's position, if the library reads it from the cache."""
        return None

    def live_tensors(self, cache: Cache) -> dict[Slot, Tensor]:
        """The cache's own memory, if torch can overwrite it. `Context` then scrubs what it erases."""
        return {}

    @contextmanager
    def watching(self, cache: Cache) -> Iterator[Callable[[Cache, Iterable[object]], Remainder]]:
        """Around a redaction of `cache`. Gives a function that digests what the result holds beside its tensors."""
        yield lambda left, skip: remainder(left, self.tensors(left).values(), skip)

    def forward_hiding(self, tokens: list[int], span: range, hidden_from: int, way: int) -> Tensor | None:
        """As `forward`, with the span masked from the tokens from `hidden_from` on. It checks `evict`.

        `way` counts up from 0, so that an engine with several attention kernels can take them in turn.
        """
        return None

    def states_after(self, cache: Cache, position: int, texts: list[list[int]], depth: int | None) -> list[Any]:
        """The `tensors` after each text is read on from `cache`. Only the layers below `depth` are needed."""
        forks = [self.fork(cache) for _ in texts]
        for fork, text in zip(forks, texts, strict=True):
            self.extend(fork, text, position)
        return list(map(self.tensors, forks))

    def draw(self, logits: Tensor, temperature: float, seed: int, step: int, steps: int) -> int:
        """A sample of the next token, which depends on the seed and the step alone."""
        generator = torch.Generator().manual_seed(seed * 1031 + step)
        return int(torch.multinomial((logits.float().cpu() / temperature).softmax(-1), 1, generator=generator))

    def with_exact_cache(self) -> Self:
        """Without the options that make the cache differ from `forward`, such as quantising it."""
        return self

    def with_fast_kernels(self) -> Self:
        """For `Context(fast_kernels=True)`."""
        return self


class Editor:
    """What `request`'s helpers do to a cache. An engine whose arrays are not torch's brings its own."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def token_array(self, tokens: list[int]) -> Any:
        return torch.tensor([tokens], dtype=torch.long, device=self.engine.info.device)

    def kv(self, cache: Cache, layer: int) -> tuple[Any, Any]:
        tensors = self.engine.tensors(cache)
        return tensors[Slot(layer, "keys")], tensors[Slot(layer, "values")]

    def entry_count(self, cache: Cache, layer: int) -> int:
        return int(self.kv(cache, layer)[0].shape[2])

    def linear_state(self, cache: Cache, layer: int) -> dict[Slot, Any]:
        return {slot: one for slot, one in self.engine.tensors(cache).items() if slot.layer == layer and slot.is_linear}

    def set_kv(self, cache: Cache, layer: int, keys: Any, values: Any, position: int) -> Cache:
        """Returns the cache to go on with, which may be the same one."""
        new = {Slot(layer, "keys"): keys, Slot(layer, "values"): values}
        return self.engine.assemble(self.engine.tensors(cache) | new, position)

    def keep_entries(self, cache: Cache, layer: int, kept: list[bool], position: int) -> Cache:
        """Move some of a layer's KV entries to fresh storage, and drop the others. Returns as `set_kv` does."""
        keys, values = (tensor[:, :, torch.tensor(kept, dtype=torch.bool)] for tensor in self.kv(cache, layer))
        return self.set_kv(cache, layer, keys, values, position)

    def drop_positions(self, cache: Cache, positions: range) -> None:
        """Remove these KV entries from every layer, in place. Only for an engine that `has_unsplit_kv`."""
        raise NotImplementedError

    def has_room(self, cache: Cache, tokens: int) -> bool:
        return True

    def in_window(self, cache: Cache, layer: int, oldest_first: Sequence[int]) -> list[int]:
        """Which of the tokens that a layer has read it holds entries for."""
        window = self.engine.info.windows[layer]
        if not window:
            return list(oldest_first)
        # A static layer, or one that records its past, holds more than the next token can see.
        count = max(window - 1, self.entry_count(cache, layer))
        return list(oldest_first[max(0, len(oldest_first) - count) :])
