"""The backend for an mlx-lm model. A batch of contexts is a list of `State`."""

import random
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper
from torch import Tensor

from vestige.backends.mlx import batched, loading
from vestige.backends.mlx.arrays import dtype_name
from vestige.backends.mlx.decode import decode, score
from vestige.backends.mlx.gates import Gates
from vestige.backends.mlx.model import LoadedModel, require_model
from vestige.backends.mlx.prefill import MlxPrefill
from vestige.backends.mlx.reference import StockReference
from vestige.backends.mlx.state import LiveSnapshot, State, difference
from vestige.core.backend import Backend, Need, Pace, Prefill, Reply, Sampling, Tokens
from vestige.core.rendered import PLANTED, Passage, RenderedItem
from vestige.core.renderer import Renderer
from vestige.core.state import Redacted, Slot
from vestige.errors import VestigeError
from vestige.files import digest
from vestige.payloads.filler import sentences
from vestige.store.records import Setup
from vestige.store.settings import Settings

_TIMED_TOKENS = 64


class MlxBackend(Backend):
    is_batched = False

    def __init__(self, settings: Settings, renderer: Renderer, model: Any = None) -> None:
        super().__init__(settings, renderer)
        if settings.device_map or settings.device != Settings().device:
            raise VestigeError("mlx chooses its own device: leave out device and device_map")
        self._model = model
        self._config = loading.load_config(settings) if model is None else vars(getattr(model, "args", model))
        self._text_config = self._config.get("text_config") or self._config
        self.context_limit = self._text_config.get("max_position_embeddings") or self._text_config.get("n_positions")

    @staticmethod
    def settings_of(given: Any) -> dict[str, Any]:
        require_model(given)
        return {
            "model": getattr(given, "model_type", type(given).__name__),
            "dtype": dtype_name(LoadedModel(given).dtype),
        }

    @staticmethod
    def tokenizer_of(given: Any) -> Any:
        return given._tokenizer if isinstance(given, TokenizerWrapper) else given

    def _stop_tokens(self) -> set[int]:
        configured = [config.get("eos_token_id") for config in (self._config, self._text_config)]
        listed = [token for one in configured for token in (one if isinstance(one, list) else [one])]
        return {token for token in (*listed, self.renderer.tokenizer.eos_token_id) if token is not None}

    def start(self, items: list[RenderedItem]) -> Setup:
        settings, tokenizer, device = self.settings, self.renderer.tokenizer, mx.default_device()
        if device == mx.cpu:
            mx.disable_compile()  # There it starts a C++ compiler, for seconds, and gains nothing.
        model, commit = loading.load_model(settings, self._config) if self._model is None else (self._model, None)
        self.loaded = loaded = LoadedModel(model, settings.kv_bits, settings.max_kv_size)
        layout = loaded.layout
        stored = self._text_config.get("dtype") or self._text_config.get("torch_dtype")
        if self._model is None and "dtype" in settings.model_fields_set and stored != dtype_name(loaded.dtype):
            self.checkpoint_dtype = stored

        self.attention_layers = layout.attention_layers
        self.recurrent_layers = sorted({slot.layer for slot in layout.places if slot.kind == "recurrent"})
        has = {
            Need.KV: layout.attention_layers,
            Need.LINEAR: layout.linear_layers,
            Need.CONV: any(slot.kind == "conv" for slot in layout.places),
            Need.RECURRENT: self.recurrent_layers,
        }
        self.abilities = frozenset({Need.SCORES, Need.SAMPLING, Need.TWINS, Need.STATE, *filter(has.get, has)})

        # mlx does not check an index, and would embed such a token from whatever lies behind the table.
        if tokenizer.vocab_size > loaded.vocabulary:
            raise VestigeError(f"the tokenizer has {len(tokenizer)} tokens, the model {loaded.vocabulary}")
        gates = Gates(loaded, self.renderer.plain(sentences(random.Random(0), 60)))
        results, self.tolerance = gates.run(), gates.audited_tolerance
        config = repr(sorted(self._config.items()))
        return Setup(
            model=settings.model,
            revision=commit or settings.revision,
            model_type=self._config.get("model_type", ""),
            fingerprint=digest([loaded.fingerprint(), config, tokenizer.get_vocab(), tokenizer.chat_template]),
            dtype=dtype_name(loaded.dtype),
            kernels={"device": device.type.name},
            versions={"mlx-lm": version("mlx-lm"), "mlx": version("mlx")},
            attention_layers=layout.attention_layers,
            linear_layers=layout.linear_layers,
            gates=results,
            tolerance=gates.tolerance,
        )

    def prefill(self, passages: list[Passage], original: Prefill | None = None) -> MlxPrefill:
        return MlxPrefill(self.loaded, passages, original, self.renderer.tokenizer, self.settings.all_distances)

    def fork(self, batches: list[list[State]], chosen: list[int], prompts: list[Tokens]) -> list[State]:
        states = [batch[index] for batch in batches for index in chosen]
        return [state.after(prompt) for state, prompt in zip(states, prompts, strict=True)]

    def generate(self, forked: list[State], limit: int, sampling: Sampling | None = None) -> list[Reply]:
        sampling, stops = sampling or Sampling(0.0, [0] * len(forked)), self._stop_tokens()
        seeded = zip(forked, sampling.seeds, strict=True)
        answers = (decode(state, limit, stops, sampling.temperature, seed) for state, seed in seeded)
        return [Reply(self.renderer.tokenizer.decode(tokens), finite=is_finite) for tokens, is_finite in answers]

    def score(self, forked: list[State], leads: list[Tokens], candidates: Sequence[Sequence[Tokens]]) -> list[Reply]:
        asked = zip(forked, leads, candidates, strict=True)
        return [Reply(scores=score(state.after(lead), own)) for state, lead, own in asked]

    def compare_twins(
        self, contexts: list[State], twins_by_name: dict[str, Callable[[], list[State]]], items: list[RenderedItem]
    ) -> list[Reply | None]:
        twins = {name: make() for name, make in twins_by_name.items()}
        replies: list[Reply | None] = []
        for index, (state, rendered) in enumerate(zip(contexts, items, strict=True)):
            question = rendered.question.tokens
            logits = state.logits_along(question)[-1]
            found = {
                name: difference(state, others[index], (logits, others[index].logits_along(question)[-1]))
                for name, others in twins.items()
            }
            held = {name: states[index].trace.remainder for name, states in {PLANTED: contexts, **twins}.items()}
            is_finite = state.is_finite() and bool(logits.isfinite().all())
            replies.append(Reply(twins=found, remainders=held, finite=is_finite))
        return replies

    def write(self, prompts: list[list[int]]) -> list[str]:
        empty, limit = State.empty(self.loaded), self.settings.max_new_tokens
        return [self.generate([empty.after(prompt)], limit)[0].text for prompt in prompts]

    def inspect(self, contexts: list[State], index: int) -> Redacted:
        state = contexts[index]
        return Redacted(LiveSnapshot(state.tensors, state.next_position, state=state), state.trace)

    def states_after(self, texts: list[list[int]], depth: int | None) -> list[dict[Slot, Tensor]]:
        return batched.states_after(self.loaded, texts, depth)

    def reference(self) -> StockReference:
        return StockReference(self.loaded, self.tolerance)

    def pace(self) -> Pace:
        def seconds(tokens: int) -> float:
            began = time.perf_counter()
            State.empty(self.loaded).after([3] * tokens)
            return time.perf_counter() - began

        return Pace(seconds(1), seconds(_TIMED_TOKENS) / _TIMED_TOKENS, 1)
