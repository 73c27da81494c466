"""A loaded model, with what two short trial calls reveal about its state."""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor

from vestige.backends.transformers.cache import Cache, Layout, cache_keyword, new_cache, tensors_of
from vestige.errors import VestigeError

VERSION: str = transformers.__version__
_learned: WeakKeyDictionary[Any, tuple[object, Layout, bool]] = WeakKeyDictionary()


def require_model(model: object) -> None:
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config") and hasattr(model, "get_input_embeddings")):
        raise VestigeError(
            f"expected a model's name, its folder or a loaded transformers model, not {type(model).__name__}"
        )


class LoadedModel:
    """Calls a model as stock transformers would. It puts the model in evaluation mode."""

    def __init__(self, model: Any) -> None:
        require_model(model)
        model = getattr(model, "_orig_mod", model)  # Inside `torch.compile`, which would recompile at every shape.
        self.model = model.eval() if model.training else model
        self.config = model.config.get_text_config()
        embedding = model.get_input_embeddings()
        # Offloaded weights sit on `meta`; accelerate's hook knows where they run.
        hook = getattr(embedding, "_hf_hook", None)
        self.device = torch.device(getattr(hook, "execution_device", None) or embedding.weight.device)
        self.dtype: torch.dtype = embedding.weight.dtype
        self.vocabulary: int = embedding.weight.shape[0]
        self.max_tokens: int | None = getattr(self.config, "max_position_embeddings", None)
        self._keyword = cache_keyword(model)
        self._parameters = inspect.signature(model.forward).parameters
        placement = (self.device, self.dtype)
        if model not in _learned or _learned[model][0] != placement:
            _learned[model] = (placement, *self._learn())
        _, self.layout, self.stepwise = _learned[model]

    def _learn(self) -> tuple[Layout, bool]:
        """The layout, and whether tokens must be fed one at a time.

        Mamba-1 layers start again from zero when given two or more tokens, which would read as "no leak".
        """
        ids = torch.arange(3, 9, device=self.device)[None]
        cache = new_cache(self.model)
        self.call(ids, ids - 3, cache)
        layout = Layout(cache)
        recurrent = [slot for slot in layout.linear if slot.kind == "recurrent"]
        if not recurrent:
            return layout, False
        ends = []
        for nudge in (0.0, 8.0):
            tensors = {slot: tensor.clone() for slot, tensor in tensors_of(cache).items()}
            tensors[recurrent[0]] += nudge
            continued = layout.assemble(tensors, 6)
            self.call(ids[:, :2], ids[:, :2] + 3, continued)
            ends.append(tensors_of(continued)[recurrent[0]])
        return layout, torch.equal(*ends)

    @torch.no_grad()
    def call(self, ids: Tensor, positions: Tensor, cache: Cache, *, every: bool = False) -> Tensor:
        """Logits of the last token, or of `every` one, as [batch, tokens, vocabulary]. Mutates `cache`."""
        # Positions are always given: some families restart them at 0 with each call.
        optional = {"position_ids": positions, "logits_to_keep": 0 if every else 1}
        arguments = {name: value for name, value in optional.items() if name in self._parameters}
        logits: Tensor = self.model(input_ids=ids, use_cache=True, **{self._keyword: cache}, **arguments).logits
        return logits if every else logits[:, -1:]

    def feed(self, ids: list[int], start: int, cache: Cache, *, every: bool = False) -> Tensor:
        """Prefill one context from position `start`. Returns logits as [tokens, vocabulary]. Mutates `cache`."""
        tokens = torch.tensor([ids], device=self.device)
        positions = torch.arange(start, start + len(ids), device=self.device)[None]
        size = 1 if self.stepwise else len(ids)
        logits: list[Tensor] = []
        for part, at in zip(tokens.split(size, 1), positions.split(size, 1), strict=True):
            logits = [*(logits if every else ()), self.call(part, at, cache, every=every)[0]]
        return torch.cat(logits)

    @contextmanager
    def attention(self, implementation: str) -> Iterator[None]:
        """Use another attention implementation for a while."""
        previous = self.config._attn_implementation
        self.config._attn_implementation = implementation
        try:
            yield
        finally:
            self.config._attn_implementation = previous

    def stop_tokens(self, tokenizer: Any) -> set[int]:
        configured = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        listed = configured if isinstance(configured, list) else [configured]
        return {token for token in (*listed, getattr(tokenizer, "eos_token_id", None)) if token is not None}

    def fingerprint(self) -> str:
        """Tells models apart by their weights. A checksum made on the device, not a cryptographic one."""
        sums = []
        for weight in self.model.parameters():
            if not weight.is_meta:
                integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()]
                bits = weight.detach().flatten().view(integer)
                sums.append((bits.numel(), sum(int(part.sum(dtype=torch.int64)) for part in bits.split(2**26))))
        # Sorted and without names, which transformers changes between releases.
        return hashlib.sha256(repr((str(self.dtype), sorted(sums))).encode()).hexdigest()
