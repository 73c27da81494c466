"""Chooses a reply's next token as `model.generate` would, with transformers' own logits processors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from vestige.errors import VestigeError

_CONFIGURED = ("repetition_penalty", "no_repeat_ngram_size", "suppress_tokens")
_CONFIGURED_IF_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float = 0.0
    """0 is greedy."""
    top_p: float = 1.0
    seed: int = 0
    stops: tuple[int, ...] = ()
    """Token ids that end the reply."""
    stop_strings: tuple[str, ...] = ()
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()


def configured(config: Any) -> dict[str, Any]:
    """The settings of a `GenerationConfig`, under the names that `Context.generate` gives them."""
    if not isinstance(config, transformers.GenerationConfig):
        raise VestigeError(f"generation_config must be True, False or a GenerationConfig, not {type(config).__name__}")
    names = (*_CONFIGURED, *(_CONFIGURED_IF_SAMPLING if config.do_sample else ()))
    given = {name: getattr(config, name) for name in names} | {"stop": config.stop_strings}
    # What `model.generate` takes where a config that samples is silent.
    defaults = {"temperature": 1.0, "top_k": 50} if config.do_sample else {}
    return defaults | {name: value for name, value in given.items() if value is not None}


def _processors(sampling: Sampling, device: torch.device) -> list[Callable[[Tensor, Tensor], Tensor]]:
    """In the order of `model.generate`."""
    chain: list[Any] = []
    if sampling.repetition_penalty != 1:
        chain.append(transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
    if sampling.no_repeat_ngram_size:
        chain.append(transformers.NoRepeatNGramLogitsProcessor(sampling.no_repeat_ngram_size))
    if sampling.suppress_tokens:
        chain.append(transformers.SuppressTokensLogitsProcessor(sampling.suppress_tokens, device=str(device)))
    if not sampling.temperature:
        return chain

    # With the best score at 0, no temperature can overflow float32.
    chain.append(lambda ids, scores: scores - scores.max())
    chain.append(transformers.TemperatureLogitsWarper(max(sampling.temperature, 1e-30)))
    if sampling.top_k:
        chain.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        chain.append(transformers.TopPLogitsWarper(sampling.top_p))
    if sampling.min_p:
        chain.append(transformers.MinPLogitsWarper(sampling.min_p))
    if sampling.typical_p < 1:
        chain.append(transformers.TypicalLogitsWarper(sampling.typical_p))
    return chain


class Sampler:
    """`drawn` is how many tokens the reply has already: a continued one gets the draws that it would have had."""

    def __init__(self, sampling: Sampling, logits: Tensor, drawn: int = 0) -> None:
        self._sampling, self._processors = sampling, _processors(sampling, logits.device)
        self._generator = torch.Generator().manual_seed(sampling.seed)
        for _ in range(drawn if sampling.temperature else 0):
            self._draw(torch.ones(len(logits)))

    def _draw(self, shares: Tensor) -> int:
        return int(torch.multinomial(shares.cpu(), 1, generator=self._generator))

    def choose(self, ids: list[int], logits: Tensor) -> int:
        """The token after `ids`, which are the whole context."""
        looks_back = self._sampling.repetition_penalty != 1 or self._sampling.no_repeat_ngram_size
        earlier = torch.tensor([ids if looks_back else []], dtype=torch.long, device=logits.device)
        scores = logits[None].to(torch.float32, copy=True)
        if not scores.max().isfinite():
            raise VestigeError("the model's logits are not finite")
        for processor in self._processors:
            scores = processor(earlier, scores)
        if not scores.max().isfinite():
            raise VestigeError("the sampling settings rule out every token")
        return self._draw(scores[0].softmax(-1)) if self._sampling.temperature else int(scores.argmax())
