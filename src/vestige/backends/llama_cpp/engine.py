"""The engine for a GGUF model in llama.cpp."""

import hashlib
from collections import abc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import llama_cpp as llama
import torch
from torch import Tensor

from vestige.backends.llama_cpp.library import Model
from vestige.backends.llama_cpp.sequence import Sequence, SharedContext
from vestige.backends.llama_cpp.tokenizer import GgufTokenizer
from vestige.core.state import Remainder, Slot
from vestige.engine.protocol import Cache, Editor, EmbeddingHook, Engine, ModelInfo
from vestige.engine.storage import remainder
from vestige.errors import VestigeError
from vestige.store.records import Setup
from vestige.store.settings import Settings

_F32, _F16, _Q4_0, _Q8_0, _BF16 = 0, 1, 2, 8, 30
"""ggml's types."""
_KV_TYPES = {"float32": _F32, "bfloat16": _BF16, 4: _Q4_0, 8: _Q8_0}
_KV_STEPS = {_F32: 0.0, _F16: 2.0**-10, _BF16: 2.0**-7, _Q8_0: 2.0**-7}
_COARSEST_STEP = 2.0**-4
_ROOM, _ROOM_FOR_SELF_CHECKS = 8448, 512
"""Tokens beside the longest distance: enough for the default sweep."""
_UNKNOWN_FORMAT = (
    "This build of llama.cpp saves its state in a format that vestige does not know. It is compared as bytes, so "
    "there is no detail by layer, and no probe reads it."
)
_FREED_CELLS = "llama.cpp's state leaves out cells that were freed. Their bytes stay in its buffers until overwritten."
_of_llamas: WeakValueDictionary[int, "LlamaCppEngine"] = WeakValueDictionary()


def _options(settings: Settings, model: Model) -> Any:
    if settings.device_map or settings.revision or settings.kv_bits == 2:
        raise VestigeError("the llama.cpp backend takes no device_map and no revision, and kv_bits 4 or 8 only")
    options, length = llama.llama_context_default_params(), settings.max_context or sum(settings.shape or ())
    options.n_ctx = min(_ROOM + max(length, *settings.distances), llama.llama_model_n_ctx_train(model.pointer))
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    options.type_k = options.type_v = _KV_TYPES.get(settings.kv_bits or settings.dtype, _F16)
    if options.type_k == _F32:  # Flash attention would round the cache to 16 bits.
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    return options


def _step_of_weights(model: Model) -> float:
    """Activations are rounded to suit the weights: to 8 bits, if those are quantised."""
    if llama.llama_model_size(model.pointer) >= 4 * llama.llama_model_n_params(model.pointer):
        return 0.0
    return _KV_STEPS[_F16 if model.metadata("general.file_type") == str(_F16) else _Q8_0]


class LlamaCppEngine(Engine):
    version = llama.__version__

    def __init__(self, gguf: Model, options: Any, path: str) -> None:
        self.gguf, self.model, self.options, self.path = gguf, gguf.pointer, options, path
        self._shared, self._hooks = SharedContext(gguf, options), list[EmbeddingHook]()
        self._step = max(_KV_STEPS.get(kind, _COARSEST_STEP) for kind in (options.type_k, options.type_v))
        self.info = ModelInfo(
            self._shared.format.windows if self._shared.format else {},
            gguf.vocabulary,
            {_F32: torch.float32, _BF16: torch.bfloat16}.get(options.type_k, torch.float16),
            options.n_ctx,
            rounding_step=max(self._step, _step_of_weights(gguf)),
            routes_tokens=int(gguf.metadata(f"{gguf.metadata('general.architecture')}.expert_count") or 0) > 1,
            has_unsplit_kv=not self._shared.format and not llama.llama_model_is_recurrent(gguf.pointer),
            skips_positions=self._shared.format is not None,
        )

    @classmethod
    def load(cls, settings: Settings, model: Any = None) -> Self:
        """A `llama_cpp.Llama` gives its weights and its settings. Its own context is left alone."""
        if model is None:
            gguf = Model.load(settings.model, on_gpu=settings.device != "cpu")
            return cls(gguf, _options(settings, gguf), settings.model)
        if not isinstance(model, llama.Llama):
            raise VestigeError(f"expected a GGUF file or a llama_cpp.Llama, not {type(model).__name__}")
        if not isinstance(engine := _of_llamas.get(id(model)), cls):
            options = type(model.context_params).from_buffer_copy(model.context_params)
            options.n_ctx = model.n_ctx()
            engine = _of_llamas[id(model)] = cls(Model(model.model, model), options, model.model_path)
        return engine

    @classmethod
    def tokenizer_in(cls, settings: Settings) -> GgufTokenizer:
        return GgufTokenizer(Model.load(settings.model, vocab_only=True))

    @classmethod
    def tokenizer_of(cls, given: Any) -> Any:
        if isinstance(given, llama.LlamaTokenizer):
            return GgufTokenizer(Model(given._model.model, given))
        return given

    @classmethod
    def name_of(cls, model: Any) -> tuple[str, str]:
        engine = cls.load(Settings(), model)
        return Path(engine.path).name, engine.info.dtype_name

    def describe(self, settings: Settings, tokenizer: Any) -> Setup:
        on_gpu = settings.device != "cpu" and llama.llama_supports_gpu_offload()
        changes = {
            "model": Path(self.path).name,
            "model_type": self.gguf.metadata("general.architecture"),
            "kernels": {"device": "llama.cpp's GPU backend" if on_gpu else "cpu"},
            "versions": {"llama-cpp-python": self.version},
            "notes": [_FREED_CELLS] + [_UNKNOWN_FORMAT] * (self._shared.format is None),
        }
        return super().describe(settings, tokenizer).model_copy(update=changes)

    def empty(self) -> Sequence:
        return Sequence(self._shared)

    def _poisoned(self, tokens: abc.Sequence[int]) -> list[bool]:
        """The library gives no embeddings. Hooks get ones in their place, and only a NaN that they return is used."""
        embedded = torch.ones(1, len(tokens), 1)
        for hook in self._hooks:
            embedded = hook(torch.tensor([tokens]), embedded)
        return embedded.isnan().flatten().tolist()

    def extend(self, cache: Cache, tokens: abc.Sequence[int], position: int | None, *, every: bool = False) -> Tensor:
        with self._shared.lock:
            position = cache.next_position if position is None else position
            if position != cache.next_position and self.info.skips_positions:
                cache.edited(position)  # The library refuses a jump, so the cells are numbered up to it.
            live, found = cache.load(), list[Tensor]()
            for as_nan, run in groupby(zip(tokens, self._poisoned(tokens), strict=True), key=lambda pair: pair[1]):
                own = [token for token, _ in run]
                found.append(torch.from_numpy(live.read(0, own, position, every=every, as_nan=as_nan)))
                position += len(own)
        return torch.cat(found) if every else found[-1]

    def tensors(self, cache: Cache) -> dict[Slot, Tensor]:
        if not isinstance(cache, Sequence):
            raise VestigeError(f"expected request.cache or a copy of it, not {type(cache).__name__}")
        with self._shared.lock:
            return cache.tensors()

    def assemble(self, tensors: dict[Slot, Tensor], position: int) -> Sequence:
        return Sequence(self._shared, dict(tensors), position)

    def position_of(self, cache: Cache) -> int | None:
        with self._shared.lock:
            return cache.next_position if isinstance(cache, Sequence) else None

    def forward(self, tokens: list[int]) -> Tensor:
        """llama.cpp always has a cache, so this is one call on an empty one, with nothing saved or restored."""
        with self._shared.lock:
            return torch.from_numpy(self._shared.vacate().read(0, tokens, 0, every=True))

    @contextmanager
    def hook_embedding(self, hook: EmbeddingHook) -> Iterator[None]:
        self._hooks.append(hook)
        try:
            yield
        finally:
            self._hooks.remove(hook)

    @cached_property
    def _file_digest(self) -> str:
        with Path(self.path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def fingerprint(self) -> str:
        """With the cache's types, under which the same weights leave other state."""
        return f"{self._file_digest}/{self.options.type_k}/{self.options.type_v}"

    def stop_tokens(self) -> set[int]:
        return self._ends

    @cached_property
    def _ends(self) -> set[int]:
        return {token for token in range(self.info.vocabulary) if llama.llama_vocab_is_eog(self.gguf.vocab, token)}

    @contextmanager
    def watching(self, cache: Cache) -> Iterator[Callable[[Cache, Iterable[object]], Remainder]]:
        """The bytes of every sequence count, whatever the parser makes of them."""

        def remainder_of(left: Sequence, skip: Iterable[object]) -> Remainder:
            left.put_away()
            return remainder(left, [], [*skip, self._shared], model_state=("state_bytes", "_position"))

        yield remainder_of

    def with_exact_cache(self) -> Self:
        if self._step <= _KV_STEPS[_F16]:
            return self
        options = type(self.options).from_buffer_copy(self.options)
        options.n_ctx, options.type_k, options.type_v = _ROOM_FOR_SELF_CHECKS, _F16, _F16
        return type(self)(self.gguf, options, self.path)

    @cached_property
    def editor(self) -> Editor:
        return _SequenceEditor(self)


class _SequenceEditor(Editor):
    """Changes a sequence in place."""

    def linear_state(self, cache: Cache, layer: int) -> dict[Slot, Tensor]:
        cache.edited()
        return super().linear_state(cache, layer)

    def drop_positions(self, cache: Cache, positions: range) -> None:
        live, end = cache.load(), cache.next_position
        if llama.llama_memory_seq_rm(live.memory, 0, positions.start, positions.stop):
            return
        # A hybrid refuses a range at the end, so one more token is read, and taken back once the range is gone.
        recurrent = live.save(0, only_recurrent=True)
        live.read(0, [0], end, every=False)
        is_done = llama.llama_memory_seq_rm(live.memory, 0, positions.start, min(positions.stop, end))
        live.restore(0, recurrent, only_recurrent=True)
        if not (is_done and llama.llama_memory_seq_rm(live.memory, 0, end, -1)):
            raise VestigeError("this build of llama.cpp refuses to remove those KV entries")

    def set_kv(self, cache: Cache, layer: int, keys: Tensor, values: Tensor, position: int) -> Cache:
        cache.edited(position).update({Slot(layer, "keys"): keys, Slot(layer, "values"): values})
        return cache
