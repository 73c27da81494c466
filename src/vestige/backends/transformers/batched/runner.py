"""Runs a transformers model's contexts in batches. Contexts are one `State`."""

import copy
import gc
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from vestige.backends.transformers.batched import first_layer, patches, scoring, twins
from vestige.backends.transformers.batched.decode import Stepper, decode
from vestige.backends.transformers.batched.model import BatchedModel
from vestige.backends.transformers.batched.prefill import BatchedPrefill
from vestige.backends.transformers.batched.self_checks import BatchedSelfChecks
from vestige.backends.transformers.batched.sizing import Sizes, choose_sizes
from vestige.backends.transformers.batched.state import NEVER, State
from vestige.backends.transformers.engine import TransformersEngine
from vestige.backends.transformers.model import causes
from vestige.backends.transformers.model.memory import free_bytes, weight_bytes
from vestige.backends.transformers.model.sdpa import without_cudnn_attention
from vestige.core.backend import FirstLayerStates, Need, Pace, Prefill, Reply, Sampling, Tokens, Workload
from vestige.core.rendered import Passage, RenderedItem
from vestige.core.renderer import Renderer
from vestige.core.state import Slot, Snapshot, Trace
from vestige.engine.backend import EngineBackend
from vestige.engine.embeddings import rounded_otherwise
from vestige.engine.held import Held
from vestige.engine.protocol import Cache
from vestige.engine.runner import shared_opening
from vestige.errors import UnsupportedModelError, VestigeError
from vestige.store.records import SelfCheck, Setup
from vestige.store.settings import Settings

_FEWEST_CALL_TOKENS = 64
_TRIALS_FOR_PATCHES = 3


class BatchedRunner(EngineBackend):
    is_batched = can_hide = True
    sizes = Sizes(1, 32)

    def __init__(
        self, settings: Settings, renderer: Renderer, engine: TransformersEngine, batched: BatchedModel | None = None
    ) -> None:
        super().__init__(settings, renderer, engine)
        self.abilities |= {Need.SPLICING}
        self.context_limit = engine.context_limit_of(settings, engine.model)
        with ExitStack() as stack:
            stack.enter_context(without_cudnn_attention())
            self.loaded, self.batched = engine.loaded, batched or BatchedModel(engine.loaded)
            self._opened = stack.pop_all()
        self._tried_for_patches: Counter[str] = Counter()

    def close(self) -> None:
        self._opened.close()

    def self_checks(self, text: list[int]) -> tuple[list[SelfCheck], list[str]]:
        loaded, fusion, checks = self.loaded, self.batched.fusion, BatchedSelfChecks(self, text)
        results, self.tolerance = checks.run(), checks.tolerance
        if fusion.graphs and not all(one.passed for one in results):
            fusion.graphs = None  # The model may mix its tokens somewhere that the graphs are not cut.
            return self.self_checks(text)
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
        exact = TransformersEngine(copy.deepcopy(loaded.model).float())
        batched = BatchedModel(exact.loaded, captures=bool(fusion.graphs))
        return results + BatchedSelfChecks(BatchedRunner(self.settings, self.renderer, exact, batched), text).run(), []

    def start(self, items: list[RenderedItem]) -> Setup:
        setup, fusion = super().start(items), self.batched.fusion
        graphs = {"short calls": "CUDA graphs"} if fusion.graphs else {}
        return setup.model_copy(update={"kernels": setup.kernels | fusion.operations | graphs})

    def prefill(self, passages: list[Passage], original: Prefill | None = None) -> BatchedPrefill:
        return BatchedPrefill(self, self.batched, passages, original)

    def empty(self, count: int) -> State:
        return self.batched.empty(count)

    def read(self, contexts: State, prompts: Sequence[Tokens], *, in_place: bool = False) -> State:
        state, logits = self.batched.prefill_with_logits(contexts, prompts, in_place=in_place)
        return replace(state, logits=logits)

    def logits_of(self, contexts: State) -> Tensor:
        if contexts.logits is None:
            raise VestigeError("fork the contexts with a prompt before generating or scoring")
        return contexts.logits

    def logits_along(self, contexts: State, tokens: Tokens) -> Tensor:
        return scoring.logits_along(self.batched, contexts, tokens)

    def steps(self, contexts: State, prompts: Sequence[Tokens]) -> Tensor:
        stepper = Stepper(self.batched, contexts.take(range(len(contexts))), len(prompts[0]))
        return torch.stack([stepper.step(tokens).clone() for tokens in self.batched.tensor(prompts).T], 1)

    def open(self, contexts: State, index: int) -> Cache:
        return self.engine.assemble(contexts.export(index, self.loaded.layout), contexts.next_positions[index])

    def adopt(self, held: Held) -> State:
        state = State.of(held.tensors, held.next_position)
        for layer, hidden in held.hidden.items():
            if len(hidden) != state.kv[layer].width:
                raise VestigeError(f"layer {layer}: KV entries were added or removed after some were hidden")
            state.kv[layer].positions[0, torch.tensor(hidden, dtype=torch.bool)] = NEVER
        masks = {tuple((state.kv[layer].positions[0] != NEVER).tolist()) for layer in self.loaded.layout.indexers}
        if len(masks) > 1:
            raise VestigeError(
                "the layers with a sparse-attention indexer share one mask, so they must keep the same entries"
            )
        return State.stack([self.with_trace(state, held.trace)])

    def joined(self, batches: list[State]) -> State:
        return State.stack(batches)

    def with_trace(self, contexts: State, trace: Trace) -> State:
        return replace(contexts, traces=(trace,) * len(contexts))

    def trace_of(self, contexts: State, index: int) -> Trace:
        return contexts.trace(index)

    def snapshot(self, contexts: State, index: int) -> Snapshot:
        return contexts.snapshot(index, self.loaded.layout)

    def of_snapshot(self, snapshot: Snapshot) -> State:
        return State.of(snapshot.tensors, snapshot.next_position)

    def state_gaps(self, first: State, second: State) -> list[dict[str, float]]:
        return twins.state_gaps(first, second)

    def next_positions(self, contexts: State) -> list[int]:
        return list(contexts.next_positions)

    def are_finite(self, contexts: State) -> list[bool]:
        return twins.are_finite(contexts)

    def fork(self, batches: list[State], chosen: list[int], prompts: list[Tokens]) -> State:
        copied = State.stack(batches, None if all(chosen == [*range(len(state))] for state in batches) else chosen)
        return self.read(copied, prompts, in_place=True)

    def decode(self, forked: State, limit: int, sampling: Sampling | None) -> list[tuple[list[int], bool]]:
        answers, finite = decode(self.batched, forked, self.logits_of(forked), limit, self.stop_tokens(), sampling)
        return list(zip(answers, finite, strict=True))

    def score(self, forked: State, leads: list[Tokens], candidates: Sequence[Sequence[Tokens]]) -> list[Reply]:
        logits = self.logits_of(forked)
        if any(leads):
            found = scoring.score_after_leads(self.batched, forked, logits, leads, candidates, self.sizes.led)
        else:
            found = scoring.score(self.batched, forked, logits, candidates)
        return [Reply(scores=scores) for scores in found]

    def states_after(self, texts: list[list[int]], depth: int | None) -> list[dict[Slot, Tensor]]:
        batched, shared = self.batched, shared_opening(texts)
        start = batched.prefill(batched.empty(1, depth), [texts[0][:shared]])
        kv_bytes = self.loaded.layout.token_bytes * len(texts[0]) * len(start.kv) // max(1, len(self.attention_layers))
        context_bytes = sum(tensor.nbytes for tensor in start.linear.values()) + kv_bytes
        together = max(1, min(batched.call_tokens // 32, free_bytes(self.loaded.device) // 8 // context_bytes))
        states = []
        for first in range(0, len(texts), together):
            rests = [text[shared:] for text in texts[first : first + together]]
            state = batched.prefill(start.take([0] * len(rests)), rests, in_place=True)
            states += [state.export(index, self.loaded.layout, copy=False) for index in range(len(rests))]
        return states

    def first_layer_states(self, samples: list[list[int]]) -> FirstLayerStates | None:
        return first_layer.shortcut_for(self.batched, samples)

    def rounding_otherwise(self) -> AbstractContextManager[object]:
        return rounded_otherwise(self.engine)

    def attention_is_patched(self, name: str, cache: Cache, left: State, text: list[int]) -> bool:
        """Batches attend through vestige's own function, so the span would be read as if it had not been hidden."""
        if self._tried_for_patches[name] >= _TRIALS_FOR_PATCHES:
            return False
        is_patched = patches.attention_is_patched(self.loaded, cache, left, text)
        self._tried_for_patches[name] += not is_patched
        return is_patched

    def pace(self) -> Pace:
        contexts, tokens = (4 if self.loaded.device.type == "cpu" else 16), 64
        token_seconds = self._seconds_for(contexts, tokens) / (contexts * tokens)
        return Pace(self._seconds_for(1, 1), token_seconds, self.sizes.items)

    def plan_batches(self, work: Workload) -> None:
        self.sizes = choose_sizes(self.loaded, work, self.settings.batch_size, self.batched.call_tokens)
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
        if (failed, self.sizes.contexts) == (1, 1) and self.batched.call_tokens <= _FEWEST_CALL_TOKENS:
            raise VestigeError("out of memory with one item at a time. Try a shorter distance, or --device-map auto")
        self.sizes = replace(self.sizes, items=failed, contexts=min(self.sizes.contexts, failed * self._arms)).halved()
        self.batched.call_tokens = max(_FEWEST_CALL_TOKENS, self.batched.call_tokens // 2)
        gc.collect()
        torch.cuda.empty_cache()
