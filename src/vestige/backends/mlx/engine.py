"""The engine for an mlx-lm model."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from importlib.metadata import version
from typing import Any, Self

import mlx.core as mx
import torch
from mlx_lm.tokenizer_utils import TokenizerWrapper
from torch import Tensor

from vestige.backends.mlx import batched, kv, loading, stock
from vestige.backends.mlx import cache as caches
from vestige.backends.mlx.arrays import Array, dtype_name, to_mlx, to_torch
from vestige.backends.mlx.leftovers import Leftovers
from vestige.backends.mlx.model import LoadedModel, intercepted, require_model
from vestige.core.state import Remainder, Slot
from vestige.engine.protocol import Cache, Editor, EmbeddingHook, Engine, ModelInfo
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.store.records import Setup
from vestige.store.settings import Settings


def _config_of(settings: Settings, model: Any) -> dict[str, Any]:
    return loading.load_config(settings) if model is None else vars(getattr(model, "args", model))


def _of_text(config: dict[str, Any], *names: str) -> Any:
    return next(filter(None, map((config.get("text_config") or config).get, names)), None)


class MlxEngine(Engine):
    version = version("mlx-lm")

    def __init__(self, loaded: LoadedModel, config: dict[str, Any], commit: str | None = None) -> None:
        self.loaded, self.model, self._config, self._commit = loaded, loaded.model, config, commit
        self.info = ModelInfo(
            loaded.layout.windows,
            loaded.vocabulary,
            getattr(torch, dtype_name(loaded.dtype)),
            _of_text(config, "max_position_embeddings", "n_positions"),
            # A difference in the last bit can move a quantised number by a whole step.
            rounding_step=2.0**-loaded.kv_bits if loaded.kv_bits else 0.0,
            routes_tokens=loaded.has_experts,
        )

    @classmethod
    def load(cls, settings: Settings, model: Any = None) -> Self:
        if settings.device_map or settings.device != Settings().device:
            raise VestigeError("mlx chooses its own device: leave out device and device_map")
        if mx.default_device() == mx.cpu:
            mx.disable_compile()  # There it starts a C++ compiler, for seconds, and gains nothing.
        config = _config_of(settings, model)
        loaded, commit = loading.load_model(settings, config) if model is None else (model, None)
        engine = cls(LoadedModel(loaded, settings.kv_bits, settings.max_kv_size), config, commit)
        if model is None and "dtype" in settings.model_fields_set:
            engine.stored_dtype = _of_text(config, "dtype", "torch_dtype")
        return engine

    @classmethod
    def context_limit_of(cls, settings: Settings, model: Any = None) -> int | None:
        limit: int | None = _of_text(_config_of(settings, model), "max_position_embeddings", "n_positions")
        return limit

    @classmethod
    def name_of(cls, model: Any) -> tuple[str, str]:
        require_model(model)
        return getattr(model, "model_type", type(model).__name__), dtype_name(LoadedModel(model).dtype)

    @classmethod
    def tokenizer_of(cls, given: Any) -> Any:
        return given._tokenizer if isinstance(given, TokenizerWrapper) else given

    def describe(self, settings: Settings, tokenizer: Any) -> Setup:
        config = repr(sorted(self._config.items()))
        return Setup(
            model=settings.model,
            revision=self._commit or settings.revision,
            model_type=self._config.get("model_type", ""),
            fingerprint=digest([self.fingerprint(), config, tokenizer.get_vocab(), tokenizer.chat_template]),
            kernels={"device": mx.default_device().type.name},
            versions={"mlx-lm": self.version, "mlx": version("mlx")},
        )

    def empty(self) -> Cache:
        return self.loaded.make_cache()

    def extend(self, cache: Cache, tokens: Sequence[int], position: int | None, *, every: bool = False) -> Tensor:
        return to_torch(self.loaded.feed(tokens, cache, position, every=every))

    def tensors(self, cache: Cache) -> dict[Slot, Tensor]:
        try:
            self.loaded.layout.require_fit(cache)
            # Never evaluated: building the graph is enough to find shapes that do not fit.
            self.loaded.call(mx.array([[0, 0]]), self.fork(cache))
            return {slot: to_torch(array) for slot, array in self.loaded.layout.extract(cache).items()}
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise VestigeError(str(error)) from error

    def fork(self, cache: Cache) -> Cache:
        """It is cheap: mlx shares an array's memory until one of the two is written."""
        return copy.deepcopy(list(cache), {id(self.model): self.model})

    def assemble(self, tensors: dict[Slot, Tensor], position: int) -> Cache:
        cache = self.loaded.assemble({slot: to_mlx(tensor) for slot, tensor in tensors.items()})
        for layer in caches.kv_layers(cache).values():
            kv.wind_on(layer, position)
        return cache

    def position_of(self, cache: Cache) -> int | None:
        return caches.offset_of(cache)

    def forward(self, tokens: list[int]) -> Tensor:
        return stock.forward(self.model, tokens)

    def forward_hiding(self, tokens: list[int], span: range, hidden_from: int, way: int) -> Tensor:
        return stock.masked_forward(self.model, tokens, span, hidden_from)

    def hook_embedding(self, hook: EmbeddingHook) -> AbstractContextManager[object]:
        def embed(call: Callable[..., Array], ids: Array) -> Array:
            return to_mlx(hook(to_torch(ids), to_torch(call(ids))))

        return intercepted(self.loaded.embedding, embed)

    def fingerprint(self) -> str:
        return self.loaded.fingerprint()

    def stop_tokens(self) -> set[int]:
        configured = [self._config.get("eos_token_id"), _of_text(self._config, "eos_token_id")]
        return {token for one in configured for token in (one if isinstance(one, list) else [one]) if token is not None}

    @contextmanager
    def watching(self, cache: Cache) -> Iterator[Callable[[Cache, Iterable[object]], Remainder]]:
        """Notes the buffers that each call of the model writes, since a slice does not show its parent."""
        leftovers = Leftovers(self.loaded.layout)
        leftovers.watch_as_it_is(cache)

        def forward(call: Callable[..., Array], *args: Any, **kwargs: Any) -> Array:
            logits = call(*args, **kwargs)
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, list):
                    leftovers.watch(argument)
            return logits

        with intercepted(self.model, forward):
            yield leftovers.of

    def states_after(self, cache: Cache, position: int, texts: list[list[int]], depth: int | None) -> list[Any]:
        return batched.states_after(self.loaded, cache, texts, depth)

    def draw(self, logits: Tensor, temperature: float, seed: int, step: int, steps: int) -> int:
        key = mx.random.split(mx.random.key(seed), steps)[step]
        return int(mx.random.categorical(to_mlx(logits.float()) / temperature, key=key))

    def with_exact_cache(self) -> Self:
        has_options = self.loaded.kv_bits or self.loaded.max_kv_size
        return type(self)(LoadedModel(self.model), self._config) if has_options else self

    @cached_property
    def editor(self) -> Editor:
        return _ArrayEditor(self)


class _ArrayEditor(Editor):
    """Gives and takes mlx's own arrays, and changes a cache in place."""

    engine: MlxEngine

    def token_array(self, tokens: list[int]) -> Array:
        return mx.array([tokens], dtype=mx.int32)

    def kv(self, cache: Cache, layer: int) -> tuple[Array, Array]:
        blank = self.engine.loaded.layout.blank
        return kv.entries(caches.kv_layers(cache)[layer]) or (blank[Slot(layer, "keys")], blank[Slot(layer, "values")])

    def linear_state(self, cache: Cache, layer: int) -> dict[Slot, Array]:
        arrays, places = caches.linear_layers(cache)[layer], self.engine.loaded.layout.places
        return {slot: arrays[place] for slot, place in places.items() if slot.layer == layer}

    def set_kv(self, cache: Cache, layer: int, keys: Array, values: Array, position: int) -> Cache:
        kv.set_entries(caches.kv_layers(cache)[layer], keys, values)
        return cache

    def keep_entries(self, cache: Cache, layer: int, kept: list[bool], position: int) -> Cache:
        kv.keep_entries(caches.kv_layers(cache)[layer], kept)
        return cache

    def in_window(self, cache: Cache, layer: int, oldest_first: Sequence[int]) -> list[int]:
        return kv.in_window(caches.kv_layers(cache)[layer], oldest_first)
