"""A whole engine: GPT-2, computed by hand, with a plain dict as its KV cache. `--backend gpt2` selects it."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import GPT2LMHeadModel

from vestige import VestigeError
from vestige.plugins import Engine, ModelInfo, Settings, Slot

Cache = dict[Slot, Tensor]
"""Each layer's keys and values, as [1, heads, entries, size]."""


class Gpt2Engine(Engine):
    version = "1"

    def __init__(self, model: GPT2LMHeadModel) -> None:
        self.model, config = model.eval(), model.config
        windows = dict.fromkeys(range(config.n_layer))
        self.info = ModelInfo(windows, config.vocab_size, model.dtype, context_limit=config.n_positions)

    @classmethod
    def load(cls, settings: Settings, model: Any = None) -> Self:
        return cls(model or GPT2LMHeadModel.from_pretrained(settings.model, revision=settings.revision))

    def empty(self) -> Cache:
        heads, width = self.model.config.n_head, self.model.config.n_embd
        slots = (Slot(layer, kind) for layer in self.info.windows for kind in ("keys", "values"))
        return {slot: torch.zeros(1, heads, 0, width // heads, dtype=self.info.dtype) for slot in slots}

    @torch.no_grad()
    def extend(self, cache: Cache, tokens: Sequence[int], position: int, *, every: bool = False) -> Tensor:
        body, ids = self.model.transformer, torch.tensor([tokens])
        hidden = body.wte(ids) + body.wpe(torch.arange(position, position + len(tokens)))
        for layer, block in enumerate(body.h):
            hidden = hidden + self._attend(cache, layer, block.attn, block.ln_1(hidden))
            hidden = hidden + block.mlp(block.ln_2(hidden))
        return self.model.lm_head(body.ln_f(hidden[0] if every else hidden[0, -1:]))

    def _attend(self, cache: Cache, layer: int, attention: Any, hidden: Tensor) -> Tensor:
        count, heads = hidden.shape[1], self.model.config.n_head
        queries, *new = attention.c_attn(hidden).view(1, count, 3, heads, -1).permute(2, 0, 3, 1, 4)
        for kind, entries in zip(("keys", "values"), new, strict=True):
            cache[Slot(layer, kind)] = torch.cat([cache[Slot(layer, kind)], entries], 2)
        keys, values = cache[Slot(layer, "keys")], cache[Slot(layer, "values")]
        causal = torch.ones(count, keys.shape[2], dtype=torch.bool).tril(keys.shape[2] - count)
        attended = scaled_dot_product_attention(queries, keys, values, causal)
        return attention.c_proj(attended.transpose(1, 2).flatten(2))

    def tensors(self, cache: Cache) -> dict[Slot, Tensor]:
        if not isinstance(cache, dict):
            raise VestigeError(f"expected a dict of keys and values, not {type(cache).__name__}")
        return dict(cache)

    def assemble(self, tensors: dict[Slot, Tensor], position: int) -> Cache:
        return dict(tensors)

    @torch.no_grad()
    def forward(self, tokens: list[int]) -> Tensor:
        """Stock transformers, so that the self-checks compare `extend` with code that it does not share."""
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0]

    def hook_embedding(self, hook: Any) -> AbstractContextManager[object]:
        return self.model.transformer.wte.register_forward_hook(lambda module, args, output: hook(args[0], output))

    def fingerprint(self) -> str:
        hashed = hashlib.sha256()
        for weight in self.model.parameters():
            hashed.update(weight.detach().float().numpy())
        return hashed.hexdigest()
