"""A loaded model, with what two short trial calls reveal about its state."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor

from vestige.backends.transformers.model import causes
from vestige.backends.transformers.model.cache import Cache, cache_keyword, new_cache, tensors_of
from vestige.backends.transformers.model.layout import Layout
from vestige.backends.transformers.model.memory import sent_to
from vestige.backends.transformers.model.sdpa import without_cudnn_attention
from vestige.backends.transformers.model.weights import stored_tensors
from vestige.backends.transformers.stock import arguments_of
from vestige.core.function import is_out_of_memory
from vestige.errors import UnsupportedModelError, VestigeError

VERSION: str = transformers.__version__
_LONGEST_CALL = 4096
"""A call that goes on from a cache has a mask with an element for each query and key."""
_learned: WeakKeyDictionary[Any, tuple[object, Layout, bool]] = WeakKeyDictionary()


def require_model(model: object, expected: str = "a loaded transformers model") -> None:
    if not (isinstance(model, torch.nn.Module) and hasattr(model, "config") and hasattr(model, "get_input_embeddings")):
        hint = ". Load it with AutoModelForCausalLM.from_pretrained" if isinstance(model, str | Path) else ""
        raise VestigeError(f"expected {expected}, not {type(model).__name__}{hint}")


def unwrapped(model: Any) -> Any:
    """Without `torch.compile`, which would recompile at every shape, and without PEFT's wrapper.

    That hides the model's arguments, while adapters such as LoRA sit in the model's own layers.
    """
    model = getattr(model, "_orig_mod", model)
    if not hasattr(type(model), "get_base_model"):
        return model
    if model.active_peft_config.is_prompt_learning or getattr(
        model.active_peft_config, "alora_invocation_tokens", None
    ):
        raise UnsupportedModelError(
            "this PEFT adapter adds to the prompt or depends on it, which vestige does not follow: use its base model"
        )
    return model.get_base_model()


@contextmanager
def refusing(model: Any, trial: str, explain: Callable[[Any], str | None]) -> Iterator[None]:
    """For a first trial of the model's own code, which may fail in any way. `explain` may know why."""
    try:
        yield
    except Exception as error:
        if isinstance(error, VestigeError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        cause = explain(model) or f"does not run {trial}: {cause}"
        raise UnsupportedModelError(f"{type(model).__name__} {cause}") from error


def context_limit(config: Any) -> int | None:
    """The most tokens that an audit can follow."""
    # Past a floor, Inkling and Llama 4 scale queries by the length of the cache, which a batch's contexts do not share.
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "log_scaling_n_floor")]
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1)
    return min((limit for limit in limits if limit and limit > 0), default=None)


class LoadedModel:
    """Calls a model as stock transformers would. It puts the model in evaluation mode."""

    def __init__(self, model: Any) -> None:
        require_model(model)
        self.model = model = unwrapped(model.eval() if model.training else model)
        self.config = model.config.get_text_config()
        embedding = model.get_input_embeddings()
        # Offloaded weights sit on `meta`; accelerate's hook knows where they run.
        hook = getattr(embedding, "_hf_hook", None)
        self.device = torch.device(getattr(hook, "execution_device", None) or embedding.weight.device)
        self.dtype: torch.dtype = embedding.weight.dtype
        self.vocabulary: int = embedding.weight.shape[0]
        self.max_tokens: int | None = getattr(self.config, "max_position_embeddings", None)
        self.indexer_budget: int = getattr(
            self.config, "indexer_budget", getattr(self.config, "index_topk", sys.maxsize)
        )
        """Up to this many tokens, sparse attention picks them all."""
        extent = getattr(self.config, "rel_extent", 0)
        self.bias_extent: int = extent and max(extent, getattr(self.config, "sliding_window", None) or 0)
        """Up to this distance, attention adds a bias that depends on the distance."""
        self._keyword = cache_keyword(model)
        self._parameters = arguments_of(model)
        placement = (self.device, self.dtype)
        if model not in _learned or _learned[model][0] != placement:
            with refusing(model, "with transformers' DynamicCache", causes.own_cache), without_cudnn_attention():
                _learned[model] = (placement, *self._learn())
        _, self.layout, self.stepwise = _learned[model]

    @cached_property
    def has_experts(self) -> bool:
        return any("expert" in name or "moe" in name for name, _ in self.model.named_parameters())

    @cached_property
    def is_quantised(self) -> bool:
        parts = (part for weight in self.model.parameters() for part in stored_tensors(weight))
        return any(part.element_size() == 1 or not part.is_floating_point() for part in parts)

    @cached_property
    def epsilon(self) -> float:
        """The rounding step of activations. Quantised kernels work in 16 bits or fewer, whatever the dtype."""
        return max(torch.finfo(self.dtype).eps, torch.finfo(torch.float16).eps if self.is_quantised else 0)

    def is_stock(self) -> bool:
        """Whether, as the model now stands, a forward call runs only the code of transformers and torch."""
        everywhere = torch.nn.modules.module
        return not (everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks) and all(
            not (one._forward_hooks or one._forward_pre_hooks or "forward" in vars(one))
            and str(getattr(type(one).forward, "__module__", "")).startswith(("torch.", "transformers."))
            for one in self.model.modules()
        )

    def _learn(self) -> tuple[Layout, bool]:
        """The layout, and whether tokens must be fed one at a time.

        Mamba-1 layers start again from zero when given two or more tokens, which would read as "no leak".
        """
        ids = torch.arange(3, 6, device=self.device)[None]
        cache = new_cache(self.model)
        self.call(ids[:, :1], ids[:, :1] - 3, cache)
        layout = Layout(cache, self.config)
        recurrent = [slot for slot in layout.linear if slot.kind == "recurrent"]
        if not recurrent:
            return layout, False
        ends = []
        for nudge in (0.0, 8.0):
            tensors = {slot: tensor.clone() for slot, tensor in tensors_of(cache).items()}
            tensors[recurrent[0]] += nudge
            continued = layout.assemble(tensors, 1)
            self.call(ids[:, 1:], ids[:, 1:] - 3, continued)
            ends.append(tensors_of(continued)[recurrent[0]])
        return layout, torch.equal(*ends)

    @torch.no_grad()
    def call(
        self, ids: Tensor, positions: Tensor, cache: Cache, *, every: bool = False, mask: Tensor | None = None
    ) -> Tensor:
        """Logits of the last token, or of `every` one, as [batch, tokens, vocabulary]. Mutates `cache`."""
        # Positions are always given: some families restart them at 0 with each call.
        optional = {"position_ids": positions, "logits_to_keep": 0 if every else 1, "attention_mask": mask}
        arguments = {name: value for name, value in optional.items() if name in self._parameters}
        logits: Tensor = self.model(input_ids=ids, use_cache=True, **{self._keyword: cache}, **arguments).logits
        return logits if every else logits[:, -1:]

    def feed(self, ids: Sequence[int], start: int, cache: Cache, *, every: bool = False) -> Tensor:
        """Prefill one context from position `start`. Returns logits as [tokens, vocabulary]. Mutates `cache`."""
        tokens = sent_to(self.device, [ids])
        positions = torch.arange(start, start + len(ids), device=self.device)[None]
        sizes = [min(_LONGEST_CALL, len(ids) - done) for done in range(0, len(ids), _LONGEST_CALL)]
        if self.stepwise:
            first = 1 if tensors_of(cache) else sizes[0]  # The first call has no state to lose.
            sizes = [first, *[1] * (len(ids) - first)]
        logits: list[Tensor] = []
        for part, at in zip(tokens.split(sizes, 1), positions.split(sizes, 1), strict=True):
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

    def fingerprint(self) -> str:
        """Tells models apart by their weights. A checksum made on the device, not a cryptographic one."""
        sums = []
        for weight in (part for whole in self.model.parameters() for part in stored_tensors(whole)):
            if not weight.is_meta:
                integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()]
                bits = weight.detach().flatten().view(integer)
                sums.append((bits.numel(), sum(int(part.sum(dtype=torch.int64)) for part in bits.split(2**26))))
        # Sorted and without names, which transformers changes between releases.
        return hashlib.sha256(repr((str(self.dtype), sorted(sums))).encode()).hexdigest()
