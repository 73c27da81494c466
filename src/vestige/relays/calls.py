"""The forward calls that a relay makes: by which model, into which cache, and on tokens or on embeddings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vestige.engine.protocol import Cache, Engine

LATENT = -1
"""In place of a token id, for an embedding that is no token's."""
_CACHE_KEYWORDS = ("past_key_values", "cache_params", "cache")


@dataclass(frozen=True)
class Call:
    reader: Engine
    tokens: list[int]
    embeddings: Tensor | None = None
    """[tokens, size], where the call was given those."""
    cache: int = 0
    """The `id` of the cache that it went into, where that is known."""

    @property
    def rows(self) -> list[Tensor | None]:
        return [None] * len(self.tokens) if self.embeddings is None else list(self.embeddings)

    def reads(self, tokens: list[int]) -> bool:
        """A latent step may be any embedding, and so a token's too."""
        wild = None if self.embeddings is None else LATENT
        pairs = zip(tokens, self.tokens, strict=False)
        return len(tokens) == len(self.tokens) and all(token in (own, wild) for token, own in pairs)


def _decoder_of(engine: Engine) -> Any:
    """The module that every way of calling a transformers model ends in. None under another engine."""
    is_known = isinstance(engine.model, torch.nn.Module) and hasattr(engine.model, "get_decoder")
    return engine.model.get_decoder() if is_known else None


def _checksums(embeddings: Tensor) -> list[int]:
    """One for each row. In integers, so that it does not depend on the other rows."""
    bits = embeddings.float().cpu().contiguous().view(torch.int32).long()
    weights = torch.randint(2**20, bits.shape[1:], generator=torch.Generator().manual_seed(0))
    return (bits * weights).sum(1).tolist()


class Recorder:
    def __init__(self, engines: list[Engine], tokens_by_checksum: dict[int, int]) -> None:
        self._engines, self._tokens, self._calls = engines, tokens_by_checksum, list[Call]()
        self._embedded: list[tuple[Tensor, Tensor]] = []

    def _on_decoder(self, engine: Engine, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        cache = next((id(kwargs[name]) for name in _CACHE_KEYWORDS if kwargs.get(name) is not None), 0)
        if (embeddings := kwargs.get("inputs_embeds")) is not None:
            self._calls.append(Call(engine, [LATENT] * embeddings.shape[1], embeddings[0].detach().clone(), cache))
        elif (ids := args[0] if args else kwargs.get("input_ids")) is not None:
            self._calls.append(Call(engine, torch.atleast_2d(ids)[0].tolist(), None, cache))

    def _on_embedding(self, engine: Engine, ids: Tensor, embedded: Tensor) -> Tensor:
        if _decoder_of(engine) is None:
            self._calls.append(Call(engine, torch.atleast_2d(ids)[0].flatten().tolist()))
        else:
            self._embedded.append((ids.flatten(), embedded.detach().flatten(0, -2) if ids.ndim else embedded[None]))
        return embedded

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for engine in self._engines:
                stack.enter_context(engine.hook_embedding(partial(self._on_embedding, engine)))
                if (decoder := _decoder_of(engine)) is not None:
                    hook = partial(self._on_decoder, engine)
                    stack.enter_context(decoder.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def calls(self, text: list[int]) -> list[Call]:
        """Text that was fed as embeddings is still text: those rows get their token ids back."""
        readers = {call.reader for call in self._calls if call.embeddings is not None}
        if not readers:
            return self._calls
        known, tokens = list(self._embedded), self._tokens
        for reader in readers:
            ids = torch.tensor(sorted(set(text)), device=reader.info.device)
            known.append((ids, reader.model.get_input_embeddings()(ids)))
        for ids, embedded in known:
            is_finite = embedded.isfinite().all(1)
            tokens |= zip(_checksums(embedded[is_finite]), ids[is_finite.to(ids.device)].tolist(), strict=True)
        return [
            call
            if call.embeddings is None
            else replace(call, tokens=[tokens.get(checksum, LATENT) for checksum in _checksums(call.embeddings)])
            for call in self._calls
        ]


def read_embedding(engine: Engine, cache: Cache, embedding: Tensor, position: int) -> None:
    """One latent step."""

    def swap(module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        ids = {} if args else {"input_ids": None}
        return (None, *args[1:]) if args else (), kwargs | ids | {"inputs_embeds": embedding[None, None]}

    with _decoder_of(engine).register_forward_pre_hook(swap, with_kwargs=True):
        engine.extend(cache, [0], position)
