"""A loaded mlx-lm model, with what a short trial call reveals about it."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

from vestige.backends.mlx import cache as caches
from vestige.backends.mlx.arrays import Array, raw_view
from vestige.backends.mlx.cache import Cache, Layout
from vestige.core.state import Slot
from vestige.errors import VestigeError

LONGEST_CALL = 2048
"""As in mlx-lm's own prefill."""
_TRIAL = [3, 4, 5, 6, 7, 8]
_GROUP_SIZES = (64, 32)


@contextmanager
def intercepted(module: Any, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, calls of the module go to `wrapper(call, *arguments)`. mlx has no hooks."""
    original = type(module)

    def call(own: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(original.__call__, own), *args, **kwargs)

    object.__setattr__(module, "__class__", type(original.__name__, (original,), {"__call__": call}))
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", original)


def require_model(model: object) -> None:
    if not (isinstance(model, nn.Module) and hasattr(model, "layers")):
        raise VestigeError(f"expected a model's name, its folder or a loaded mlx-lm model, not {type(model).__name__}")


class LoadedModel:
    """Calls a model as mlx-lm would. It puts the model in evaluation mode."""

    def __init__(self, model: Any, kv_bits: int | None = None, max_kv_size: int | None = None) -> None:
        require_model(model)
        model.eval()
        self.model, self.kv_bits, self.max_kv_size = model, kv_bits, max_kv_size
        self.has_experts = any("Switch" in type(module).__name__ for module in model.modules())
        self._group_size: int | None = None
        try:
            self._learn()
            if kv_bits:
                self._group_size = self._choose_group_size()
                self.feed(_TRIAL, self.assemble(self.layout.blank))
        except VestigeError as error:
            raise VestigeError(f"cannot audit this model under mlx-lm: {error}") from error
        except Exception as error:  # Each family's code raises kinds of its own.
            with_options = " with a quantised KV cache" if kv_bits else ""
            raise VestigeError(f"mlx-lm cannot run this model{with_options}: {error!r}") from error

    def _learn(self) -> None:
        cache = self.make_cache()
        caches.require_known(cache)
        embeddings: list[tuple[Any, Array]] = []

        def note(module: Any, call: Callable[..., Array], ids: Array) -> Array:
            embedded = call(ids)
            if ids.tolist() == [_TRIAL]:
                embeddings.append((module, embedded))
            return embedded

        with ExitStack() as stack:
            for module in self.model.modules():
                if isinstance(module, nn.Embedding | nn.QuantizedEmbedding):
                    stack.enter_context(intercepted(module, partial(note, module)))
            self.feed(_TRIAL, cache)
        if not embeddings:
            raise VestigeError("its token embedding was not found")
        self.embedding, self.dtype = embeddings[0][0], embeddings[0][1].dtype

        before = copy.deepcopy(cache)
        self.vocabulary: int = self.feed(_TRIAL[:1], cache).shape[-1]
        self.layout = Layout(before, cache)
        if self.max_kv_size and self.max_kv_size not in self.layout.windows.values():
            raise VestigeError("mlx-lm ignores max_kv_size for a model that makes its own cache, as this one does")

    def _choose_group_size(self) -> int:
        """mlx-lm's default, where the heads are wide enough for it."""
        if not self.layout.windows or any(self.layout.windows.values()):
            raise VestigeError("kv_bits needs attention layers, and none with a rotating cache")
        widths = {array.shape[-1] for slot, array in self.layout.blank.items() if not slot.is_linear}
        for size in _GROUP_SIZES:
            if not any(width % size for width in widths):
                return size
        raise VestigeError(f"kv_bits needs a head size that {_GROUP_SIZES[-1]} divides, not {min(widths)}")

    def make_cache(self) -> Cache:
        cache: Cache = make_prompt_cache(self.model, self.max_kv_size)
        return cache

    def quantise(self, cache: Cache) -> None:
        """As mlx-lm does after each call, so the first call of a cache still attends to exact entries."""
        if self._group_size:
            maybe_quantize_kv_cache(cache, 0, self._group_size, self.kv_bits)

    def assemble(self, arrays: dict[Slot, Array]) -> Cache:
        cache = self.layout.fill(self.make_cache(), arrays)
        self.quantise(cache)
        return cache

    def call(self, ids: Array, cache: Cache, position: int | None = None) -> Array:
        """Logits as [batch, tokens, vocabulary]. Mutates `cache`. mlx is lazy, so nothing is computed yet."""
        logits = self.model(ids, cache=cache if position is None else caches.at_position(cache, position))
        self.quantise(cache)
        return logits

    def feed(self, tokens: Sequence[int], cache: Cache, position: int | None = None, *, every: bool = False) -> Array:
        """Prefill one context, from `position` or else from the cache's own offset. Mutates `cache`.

        Returns the logits of the last token, or of `every` one, as [tokens, vocabulary].
        """
        found: list[Array] = []
        for start in range(0, len(tokens), LONGEST_CALL):
            ids = mx.array([list(tokens[start : start + LONGEST_CALL])])
            logits = self.call(ids, cache, None if position is None else position + start)[0]
            found = [*found, logits] if every else [logits[-1:]]
            mx.eval(caches.arrays_in(cache))
        return mx.concatenate(found)

    def fingerprint(self) -> str:
        """Tells models apart by their weights. A checksum, not a cryptographic one."""
        weights = tree_flatten(self.model.parameters())
        sums = sorted((weight.size, int(raw_view(weight).sum(dtype="int64"))) for _, weight in weights)
        return hashlib.sha256(repr((str(self.dtype), sums)).encode()).hexdigest()
