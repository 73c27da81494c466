"""The engine for a transformers model: one sequence at a time, on a stock cache."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from vestige.backends.transformers import stock
from vestige.backends.transformers.kernels.fast_calls import FastCalls
from vestige.backends.transformers.model import cache as caches
from vestige.backends.transformers.model import loading
from vestige.backends.transformers.model.loaded import VERSION, LoadedModel, context_limit, require_model
from vestige.core.state import Remainder, Slot
from vestige.engine.protocol import Cache, Editor, EmbeddingHook, Engine, ModelInfo
from vestige.engine.storage import remainder
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.store.records import Setup
from vestige.store.settings import Settings


class TransformersEngine(Engine):
    version = VERSION

    def __init__(self, model: Any, checkpoint: loading.Checkpoint | None = None) -> None:
        self.loaded = loaded = LoadedModel(model)
        self.model, self._checkpoint = loaded.model, checkpoint
        self._calls: LoadedModel | FastCalls = loaded
        if checkpoint and checkpoint.stored_dtype:
            self.stored_dtype = str(checkpoint.stored_dtype).removeprefix("torch.")
        self.info = ModelInfo(
            loaded.layout.windows,
            loaded.vocabulary,
            loaded.dtype,
            loaded.max_tokens,
            loaded.device,
            loaded.epsilon,
            routes_tokens=loaded.has_experts or bool(loaded.layout.indexers),
            is_stepwise=loaded.stepwise,
        )

    @classmethod
    def load(cls, settings: Settings, model: Any = None) -> Self:
        if model is not None:
            return cls(model)
        checkpoint = loading.Checkpoint(settings)
        return cls(checkpoint.load(), checkpoint)

    @classmethod
    def context_limit_of(cls, settings: Settings, model: Any = None) -> int | None:
        return context_limit((loading.Checkpoint(settings) if model is None else model).config.get_text_config())

    @classmethod
    def name_of(cls, model: Any) -> tuple[str, str]:
        require_model(model, "a model's name, its folder or a loaded transformers model")
        return getattr(model, "name_or_path", "") or type(model).__name__, str(model.dtype).removeprefix("torch.")

    def describe(self, settings: Settings, tokenizer: Any) -> Setup:
        config = {name: value for name, value in self.loaded.config.to_dict().items() if not name.startswith("_")}
        commit = self._checkpoint.commit if self._checkpoint else getattr(self.model.config, "_commit_hash", None)
        tokens = [tokenizer.get_vocab(), tokenizer.chat_template]
        return Setup(
            model=settings.model,
            revision=commit or settings.revision,
            model_type=self.model.config.model_type,
            fingerprint=digest([self.fingerprint(), repr(sorted(config.items())), tokens]),
            kernels=loading.kernels(self.loaded),
            versions={"transformers": VERSION, "torch": str(torch.__version__)},
        )

    def empty(self) -> Cache:
        return caches.new_cache(self.model)

    def extend(self, cache: Cache, tokens: Sequence[int], position: int | None, *, every: bool = False) -> Tensor:
        return self._calls.feed(tokens, position or 0, cache, every=every)

    def tensors(self, cache: Cache) -> dict[Slot, Tensor]:
        return self.loaded.layout.extract(cache)

    def live_tensors(self, cache: Cache) -> dict[Slot, Tensor]:
        return caches.tensors_of(cache)

    def assemble(self, tensors: dict[Slot, Tensor], position: int) -> Cache:
        return self.loaded.layout.assemble(tensors, position)

    def forward(self, tokens: list[int]) -> Tensor:
        return stock.full_forward(self.model, tokens)

    def forward_hiding(self, tokens: list[int], span: range, hidden_from: int, way: int) -> Tensor:
        # Flash and flex kernels take no 4D mask.
        is_eager = way % 2 or self.loaded.config._attn_implementation == "eager"
        with self.loaded.attention("eager" if is_eager else "sdpa"):
            return stock.full_forward(self.model, tokens, span, hidden_from)

    def hook_embedding(self, hook: EmbeddingHook) -> AbstractContextManager[object]:
        def on_forward(module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], embedded: Tensor) -> Tensor:
            return hook(next(iter((*args, *kwargs.values()))), embedded)

        embedding: torch.nn.Module = self.model.get_input_embeddings()
        return embedding.register_forward_hook(on_forward, with_kwargs=True)

    def fingerprint(self) -> str:
        return self.loaded.fingerprint()

    def stop_tokens(self) -> set[int]:
        configured = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        return {token for token in (configured if isinstance(configured, list) else [configured]) if token is not None}

    @contextmanager
    def watching(self, cache: Cache) -> Iterator[Callable[[Cache, Iterable[object]], Remainder]]:
        yield lambda left, skip: remainder(left, self.tensors(left).values(), skip, self.loaded.layout.attributes)

    def with_fast_kernels(self) -> Self:
        fast = copy.copy(self)
        fast._calls = FastCalls(self.loaded)
        return fast

    @cached_property
    def editor(self) -> Editor:
        return _LayerEditor(self)


class _LayerEditor(Editor):
    """Changes a cache in place, and reads only the layer that is asked for: a quantised one is costly to read."""

    engine: TransformersEngine

    def kv(self, cache: Cache, layer: int) -> tuple[Tensor, Tensor]:
        tensors = caches.tensors_of(cache, only_layer=layer)
        if Slot(layer, "keys") not in tensors:
            raise VestigeError(f"layer {layer} of this cache holds no KV entries yet")
        return tensors[Slot(layer, "keys")], tensors[Slot(layer, "values")]

    def entry_count(self, cache: Cache, layer: int) -> int:
        keys = caches.tensors_of(cache, only_layer=layer).get(Slot(layer, "keys"))
        return keys.shape[2] if keys is not None and keys.ndim == 4 else 0

    def linear_state(self, cache: Cache, layer: int) -> dict[Slot, Tensor]:
        return {slot: tensor for slot, tensor in caches.tensors_of(cache, only_layer=layer).items() if slot.is_linear}

    def set_kv(self, cache: Cache, layer: int, keys: Tensor, values: Tensor, position: int) -> Cache:
        caches.set_kv(cache, layer, keys, values)
        return cache

    def keep_entries(self, cache: Cache, layer: int, kept: list[bool], position: int) -> Cache:
        self.engine.loaded.layout.keep_entries(cache, layer, torch.tensor(kept, dtype=torch.bool))
        return cache

    def has_room(self, cache: Cache, tokens: int) -> bool:
        return caches.has_room(cache, tokens)
