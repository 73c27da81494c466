"""The backend for a transformers model."""

import copy
import gc
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from vestige.backends.transformers import causes, first_layer, loading, model, twins
from vestige.backends.transformers.decode import decode
from vestige.backends.transformers.engine import Engine
from vestige.backends.transformers.gates import Gates
from vestige.backends.transformers.model import LoadedModel, context_limit
from vestige.backends.transformers.prefill import EnginePrefill
from vestige.backends.transformers.reference import StockReference
from vestige.backends.transformers.scoring import score, score_after_leads
from vestige.backends.transformers.sizing import Sizes, choose_sizes, free_bytes, weight_bytes
from vestige.backends.transformers.state import State
from vestige.core.backend import Backend, FirstLayerStates, Need, Pace, Prefill, Reply, Sampling, Tokens, Workload
from vestige.core.rendered import Passage, RenderedItem
from vestige.core.renderer import Renderer
from vestige.core.state import Redacted, Slot
from vestige.errors import UnsupportedModelError, VestigeError
from vestige.files import digest
from vestige.payloads.filler import sentences
from vestige.store.records import Gate, Setup
from vestige.store.settings import Settings

_FEWEST_CALL_TOKENS = 64
_WRITTEN_TOGETHER = 16


def _logits_of(forked: State) -> Tensor:
    if forked.logits is None:
        raise VestigeError("fork the contexts with a prompt before generating or scoring")
    return forked.logits


class TransformersBackend(Backend):
    sizes = Sizes(1, 32)

    def __init__(self, settings: Settings, renderer: Renderer, model: Any = None) -> None:
        super().__init__(settings, renderer)
        self._model = model
        self._checkpoint = loading.Checkpoint(settings) if model is None else None
        self._config = (self._checkpoint or model).config.get_text_config()
        self.context_limit = context_limit(self._config)

    @staticmethod
    def settings_of(given: Any) -> dict[str, Any]:
        model.require_model(given, "a model's name, its folder or a loaded transformers model")
        name = getattr(given, "name_or_path", "") or type(given).__name__
        return {"model": name, "dtype": str(given.dtype).removeprefix("torch.")}

    def _run_gates(self) -> tuple[list[Gate], list[str]]:
        """The results, and notes."""
        loaded, text = self.loaded, self.renderer.plain(sentences(random.Random(0), 60))
        gates = Gates(self.engine, text)
        results, self.tolerance = gates.run(), gates.tolerance
        if self.engine.fusion.graphs and not all(gate.passed for gate in results):
            self.engine.fusion.graphs = None  # The model may mix its tokens somewhere that the graphs are not cut.
            return self._run_gates()
        if not results[0].passed and loaded.layout.attention_layers:
            for explain in (causes.state_outside_the_cache, causes.own_positions):
                if cause := explain(loaded.model):
                    raise UnsupportedModelError(f"{type(loaded.model).__name__} {cause}")
        if not self.settings.gates_in_float32 or loaded.dtype == torch.float32:
            return results, []
        if loaded.is_quantised:
            return results, ["The self-checks were not also run in float32: the model is quantised."]
        if self.settings.device_map or 3.5 * weight_bytes(loaded) > free_bytes(loaded.device):
            return results, ["The self-checks were not also run in float32: a copy of the model does not fit."]
        exact = Engine(LoadedModel(copy.deepcopy(loaded.model).float()), captures=bool(self.engine.fusion.graphs))
        return results + Gates(exact, text).run(), []

    def _require_embeddings(self, items: list[RenderedItem]) -> None:
        """A control token may lack one, as Gemma 3 1B's for images does, since only the chat template can write it."""
        tokenizer, size = self.renderer.tokenizer, self.loaded.vocabulary
        lacking = set(range(size, len(tokenizer)))
        used = (token for one in items for token in (*one.passage.tokens, *one.question.tokens))
        if lacking and (lacking - self.renderer.controls or not lacking.isdisjoint(used)):
            raise VestigeError(f"the tokenizer has {len(tokenizer)} tokens, the model {size}: it is another model's")

    def start(self, items: list[RenderedItem]) -> Setup:
        tokenizer = self.renderer.tokenizer
        self.loaded = loaded = LoadedModel(self._checkpoint.load() if self._checkpoint else self._model)
        if self._checkpoint and self._checkpoint.stored_dtype not in (None, loaded.dtype):
            self.checkpoint_dtype = str(self._checkpoint.stored_dtype).removeprefix("torch.")
        self._require_embeddings(items)
        self.engine = Engine(loaded, tokenizer)

        self.attention_layers = loaded.layout.attention_layers
        self.recurrent_layers = [slot.layer for slot in loaded.layout.linear if slot.kind == "recurrent"]
        kinds = {slot.kind for slot in loaded.layout.linear}
        has = {
            Need.KV: loaded.layout.attention_layers,
            Need.LINEAR: kinds,
            Need.CONV: "conv" in kinds,
            Need.RECURRENT: "recurrent" in kinds,
        }
        self.abilities = frozenset(
            {Need.SCORES, Need.SAMPLING, Need.TWINS, Need.STATE, Need.SPLICING, *filter(has.get, has)}
        )

        gates, notes = self._run_gates()
        config = {name: value for name, value in self._config.to_dict().items() if not name.startswith("_")}
        commit = self._checkpoint.commit if self._checkpoint else getattr(loaded.model.config, "_commit_hash", None)
        tokens = [tokenizer.get_vocab(), tokenizer.chat_template]
        graphs = {"short calls": "CUDA graphs"} if self.engine.fusion.graphs else {}
        return Setup(
            model=self.settings.model,
            revision=commit or self.settings.revision,
            model_type=loaded.model.config.model_type,
            fingerprint=digest([loaded.fingerprint(), repr(sorted(config.items())), tokens]),
            dtype=str(loaded.dtype).removeprefix("torch."),
            kernels=loading.kernels(loaded) | self.engine.fusion.operations | graphs,
            versions={"transformers": model.VERSION, "torch": str(torch.__version__)},
            attention_layers=list(loaded.layout.attention_layers),
            linear_layers=list(loaded.layout.linear_layers),
            gates=gates,
            tolerance=self.tolerance,
            notes=notes,
        )

    def prefill(self, passages: list[Passage], original: Prefill | None = None) -> EnginePrefill:
        return EnginePrefill(self.engine, passages, original)

    def fork(self, batches: list[State], chosen: list[int], prompts: list[Tokens]) -> State:
        copied = State.stack(batches, None if all(chosen == [*range(len(state))] for state in batches) else chosen)
        state, logits = self.engine.prefill_with_logits(copied, prompts, in_place=True)
        return replace(state, logits=logits)

    def generate(self, forked: State, limit: int, sampling: Sampling | None = None) -> list[Reply]:
        tokenizer = self.renderer.tokenizer
        stops = self.loaded.stop_tokens(tokenizer)
        answers, finite = decode(self.engine, forked, _logits_of(forked), limit, stops, sampling)
        return [Reply(tokenizer.decode(answer), finite=sound) for answer, sound in zip(answers, finite, strict=True)]

    def score(self, forked: State, leads: list[Tokens], candidates: Sequence[Sequence[Tokens]]) -> list[Reply]:
        if any(leads):
            found = score_after_leads(self.engine, forked, _logits_of(forked), leads, candidates, self.sizes.led)
        else:
            found = score(self.engine, forked, _logits_of(forked), candidates)
        return [Reply(scores=scores) for scores in found]

    def compare_twins(
        self, contexts: State, twins_by_name: dict[str, Callable[[], State]], items: list[RenderedItem]
    ) -> list[Reply | None]:
        return [*twins.compare(self.engine, contexts, twins_by_name, [rendered.question.tokens for rendered in items])]

    def write(self, prompts: list[list[int]]) -> list[str]:
        texts = []
        for first in range(0, len(prompts), _WRITTEN_TOGETHER):
            some: list[Tokens] = [*prompts[first : first + _WRITTEN_TOGETHER]]
            forked = self.fork([self.engine.empty(1)], [0] * len(some), some)
            texts += [reply.text for reply in self.generate(forked, self.settings.max_new_tokens)]
        return texts

    def states_after(self, texts: list[list[int]], depth: int | None) -> list[dict[Slot, Tensor]]:
        engine, shared = self.engine, max(0, min(len(commonprefix(texts)), min(map(len, texts)) - 1))
        start = engine.prefill(engine.empty(1, depth), [texts[0][:shared]])
        kv_bytes = self.loaded.layout.token_bytes * len(texts[0]) * len(start.kv) // max(1, len(self.attention_layers))
        context_bytes = sum(tensor.nbytes for tensor in start.linear.values()) + kv_bytes
        together = max(1, min(engine.call_tokens // 32, free_bytes(self.loaded.device) // 8 // context_bytes))
        states = []
        for first in range(0, len(texts), together):
            rests = [text[shared:] for text in texts[first : first + together]]
            state = engine.prefill(start.take([0] * len(rests)), rests, in_place=True)
            states += [state.export(index, self.loaded.layout, copy=False) for index in range(len(rests))]
        return states

    def first_layer_states(self, samples: list[list[int]]) -> FirstLayerStates | None:
        return first_layer.shortcut_for(self.engine, samples)

    def inspect(self, contexts: State, index: int) -> Redacted:
        return Redacted(contexts.snapshot(index, self.loaded.layout), contexts.trace(index))

    def reference(self) -> StockReference:
        return StockReference(self.engine, self.tolerance)

    def pace(self) -> Pace:
        def seconds(contexts: int, tokens: int) -> float:
            state, prompts = self.engine.empty(contexts), [list(range(3, 3 + tokens))] * contexts
            began = time.perf_counter()
            self.engine.prefill_with_logits(state, prompts, in_place=True)[1].cpu()
            return time.perf_counter() - began

        contexts, tokens = (4 if self.loaded.device.type == "cpu" else 16), min(64, self.loaded.vocabulary - 3)
        return Pace(seconds(1, 1), seconds(contexts, tokens) / (contexts * tokens), self.sizes.items)

    def plan_batches(self, work: Workload) -> None:
        self.sizes = choose_sizes(self.loaded, work, self.settings.batch_size, self.engine.call_tokens)
        self._arms = work.arms

    @property
    def most_contexts(self) -> int:
        return self.sizes.contexts_that_fit(self.loaded.device)

    def next_batch(self, waiting: list[RenderedItem], *, mixed: bool = False) -> int:
        """Batches of even size. On a CPU each holds one payload, whose like lengths make for fewer calls."""
        alike = sum(rendered.item.payload == waiting[0].item.payload for rendered in waiting)
        pool = len(waiting) if mixed or self.loaded.device.type == "cuda" else alike
        return math.ceil(pool / math.ceil(pool / self.sizes.items))

    def schedule(self, arms: list[str], distances: list[int], batch: int) -> list[tuple[int, list[str]]]:
        together = max(1, self.sizes.contexts // batch)
        return [(distance, arms[at : at + together]) for distance in distances for at in range(0, len(arms), together)]

    def make_room(self, failed: int) -> None:
        if (failed, self.sizes.contexts) == (1, 1) and self.engine.call_tokens <= _FEWEST_CALL_TOKENS:
            raise VestigeError("out of memory with one item at a time. Try a shorter distance, or --device-map auto")
        self.sizes = replace(self.sizes, items=failed, contexts=min(self.sizes.contexts, failed * self._arms)).halved()
        self.engine.call_tokens = max(_FEWEST_CALL_TOKENS, self.engine.call_tokens // 2)
        gc.collect()
        torch.cuda.empty_cache()
