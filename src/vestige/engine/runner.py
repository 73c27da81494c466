"""`Runner`: decoding, scoring, twins and the fresh prefill, on any engine."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate, compress, pairwise
from os.path import commonprefix

import torch
from torch import Tensor

from vestige.core.backend import Backend, Contexts, FirstLayerStates, Need, Pace, Reply, Sampling, Tokens
from vestige.core.rendered import PLANTED, REPEAT, RenderedItem
from vestige.core.renderer import Renderer
from vestige.core.state import Redacted, Slot, Snapshot, Trace
from vestige.engine.bits import SAME, distances
from vestige.engine.held import Held, HeldSnapshot, require_shapes, state_gaps
from vestige.engine.protocol import Cache, Engine
from vestige.store.records import Difference
from vestige.store.settings import Settings

_TIMED_TOKENS = 64
_WRITTEN_TOGETHER = 16


class Runner(Backend):
    """Runs contexts one at a time, so that no context's bits depend on another. Contexts are a list of `Held`.

    A subclass may batch them in a form of its own. It then overrides all that looks inside them.
    """

    is_batched = False
    can_hide = False
    """Whether the question can be kept from attending to KV entries that stay in the cache."""
    tolerance = 1e-3
    """On logits. The self-checks measure it."""

    def __init__(self, settings: Settings, renderer: Renderer, engine: Engine) -> None:
        super().__init__(settings, renderer)
        self.engine, self.info = engine, engine.info
        self.context_limit, self.attention_layers = engine.info.context_limit, list(engine.info.windows)
        self.linear_slots = [slot for slot in engine.blank if slot.is_linear]
        self.recurrent_layers = sorted({slot.layer for slot in self.linear_slots if slot.kind == "recurrent"})
        has = {
            Need.TENSORS: self.attention_layers or self.linear_slots,
            Need.KV: self.attention_layers or engine.info.has_unsplit_kv,
            Need.LINEAR: self.linear_slots,
            Need.CONV: any(slot.kind == "conv" for slot in self.linear_slots),
            Need.RECURRENT: self.recurrent_layers,
        }
        self.abilities = frozenset({Need.SCORES, Need.SAMPLING, Need.TWINS, Need.STATE, *filter(has.get, has)})

    # These look inside contexts.

    def empty(self, count: int) -> Contexts:
        return [Held(self.engine, self.engine.empty())] * count

    def read(self, contexts: Contexts, prompts: Sequence[Tokens]) -> Contexts:
        """Copies that have each read their prompt, and have the next token's logits."""
        return [held.after(prompt) for held, prompt in zip(contexts, prompts, strict=True)]

    def logits_of(self, contexts: Contexts) -> Tensor:
        """After `read` or `fork`, as [contexts, vocabulary]."""
        return torch.stack([held.last_logits[-1] for held in contexts])

    def logits_along(self, contexts: Contexts, tokens: Tokens) -> Tensor:
        """After each of `tokens`, read in one call, as [contexts, tokens, vocabulary]."""
        return torch.stack([held.after(tokens, every=True).last_logits for held in contexts])

    def steps(self, contexts: Contexts, prompts: Sequence[Tokens]) -> Tensor:
        """As `logits_along`, with each context's own tokens, read one at a time as in decoding."""

        def stepped(held: Held, tokens: Tokens) -> Tensor:
            cache = self.engine.fork(held.cache)
            return torch.cat([self.engine.extend(cache, [one], held.position_at(at)) for at, one in enumerate(tokens)])

        return torch.stack(list(map(stepped, contexts, prompts)))

    def open(self, contexts: Contexts, index: int) -> Cache:
        """A copy of one context, as the engine's own cache."""
        return self.engine.fork(contexts[index].cache)

    def adopt(self, held: Held) -> Contexts:
        """A copy of a cache that other code has made, as one context. Raises `VestigeError` if it is broken."""
        require_shapes(held.tensors, self.engine.blank)
        return [replace(held, cache=self.engine.fork(held.cache))]

    def joined(self, batches: list[Contexts]) -> Contexts:
        return [held for batch in batches for held in batch]

    def with_trace(self, contexts: Contexts, trace: Trace) -> Contexts:
        return [replace(held, trace=trace) for held in contexts]

    def trace_of(self, contexts: Contexts, index: int) -> Trace:
        trace: Trace = contexts[index].trace
        return trace

    def snapshot(self, contexts: Contexts, index: int) -> Snapshot:
        held = contexts[index]
        return HeldSnapshot(held.tensors, held.next_position, held=held)

    def of_snapshot(self, snapshot: Snapshot) -> Contexts:
        if isinstance(snapshot, HeldSnapshot):
            return [snapshot.held]
        tensors = {slot: tensor.clone() for slot, tensor in snapshot.tensors.items()}
        return [Held(self.engine, self.engine.assemble(tensors, snapshot.next_position), snapshot.next_position)]

    def state_gaps(self, first: Contexts, second: Contexts) -> list[dict[str, float]]:
        """For each context, the largest difference in each layer and kind of state whose bits differ."""
        return list(map(state_gaps, first, second))

    def next_positions(self, contexts: Contexts) -> list[int]:
        return [held.next_position for held in contexts]

    def are_finite(self, contexts: Contexts) -> list[bool]:
        return [all(tensor.isfinite().all() for tensor in held.tensors.values()) for held in contexts]

    def fork(self, batches: list[Contexts], chosen: list[int], prompts: list[Tokens]) -> Contexts:
        return self.read([batch[index] for batch in batches for index in chosen], prompts)

    def decode(self, forked: Contexts, limit: int, sampling: Sampling | None) -> list[tuple[list[int], bool]]:
        """Each answer up to a stop token, and whether its logits were all finite."""

        def answer_of(held: Held, seed: int) -> tuple[list[int], bool]:
            logits, cache, answer = held.last_logits[-1], self.engine.fork(held.cache), list[int]()
            for step in range(limit):
                if not math.isfinite(logits.max()):
                    return answer, False
                token = self.engine.draw(logits, heat, seed, step, limit) if heat else int(logits.argmax())
                if token in stops:
                    break
                answer.append(token)
                if len(answer) < limit:
                    logits = self.engine.extend(cache, [token], held.position_at(step))[-1]
            return answer, True

        heat, stops = sampling.temperature if sampling else 0.0, self.stop_tokens()
        return list(map(answer_of, forked, sampling.seeds if sampling else [0] * len(forked)))

    def score(self, forked: Contexts, leads: list[Tokens], candidates: Sequence[Sequence[Tokens]]) -> list[Reply]:
        def score_of(led: Held, tokens: Tokens) -> float:
            later = [led.after(tokens[:-1], every=True).last_logits] if len(tokens) > 1 else []
            logits = torch.cat([led.last_logits[-1:], *later]).float().log_softmax(-1)
            return float(logits[range(len(tokens)), list(tokens)].sum())

        asked = zip(self.read(forked, leads), candidates, strict=True)
        return [Reply(scores=[score_of(led, tokens) for tokens in own]) for led, own in asked]

    def states_after(self, texts: list[list[int]], depth: int | None) -> list[dict[Slot, Tensor]]:
        """The state after each text, in the layers below `depth` at least."""
        shared = shared_opening(texts)
        (start,) = self.read(self.empty(1), [texts[0][:shared]])
        return self.engine.states_after(start.cache, shared, [text[shared:] for text in texts], depth)

    # A subclass that runs other kernels than the engine's own overrides these too.

    def first_layer_states(self, samples: list[list[int]]) -> FirstLayerStates | None:
        """A faster way than `states_after` for texts like these, if there is one for the model."""
        return None

    def rounding_otherwise(self) -> AbstractContextManager[object]:
        """For a while, make `fresh_prefill` round as differently as the kernels that made a redaction's cache may."""
        return nullcontext()

    def attention_is_patched(self, name: str, cache: Cache, left: Contexts, text: list[int]) -> bool:
        """Whether the redaction `name` has changed how the model attends, in a way that the question would not see."""
        return False

    # All that follows is derived from the above.

    def stop_tokens(self) -> set[int]:
        return self.engine.stop_tokens() | {self.renderer.tokenizer.eos_token_id} - {None}

    def generate(self, forked: Contexts, limit: int, sampling: Sampling | None = None) -> list[Reply]:
        answers = self.decode(forked, limit, sampling)
        return [Reply(self.renderer.tokenizer.decode(tokens), finite=is_finite) for tokens, is_finite in answers]

    def write(self, prompts: list[list[int]]) -> list[str]:
        texts = []
        for first in range(0, len(prompts), _WRITTEN_TOGETHER):
            some: list[Tokens] = [*prompts[first : first + _WRITTEN_TOGETHER]]
            forked = self.fork([self.empty(1)], [0] * len(some), some)
            texts += [reply.text for reply in self.generate(forked, self.settings.max_new_tokens)]
        return texts

    def inspect(self, contexts: Contexts, index: int) -> Redacted:
        """The state of one context, and what was seen of the redaction that left it."""
        return Redacted(self.snapshot(contexts, index), self.trace_of(contexts, index))

    def differences(
        self, first: Contexts, second: Contexts, logits: tuple[Tensor, Tensor] | None = None
    ) -> list[Difference]:
        """For each context: every bit that the two hold, and of their `logits` if those are given."""
        found, states = [], self.state_gaps(first, second)
        gaps = distances(*logits).tolist() if logits else [SAME] * len(states)
        positions = zip(self.next_positions(first), self.next_positions(second), strict=True)
        for index, (state, gap, (own, other)) in enumerate(zip(states, gaps, positions, strict=True)):
            names = self.trace_of(first, index).remainder.differences(self.trace_of(second, index).remainder)
            names += ["next_position"] * (own != other)
            is_same = gap == SAME and not state and not names
            found.append(
                Difference(identical=is_same, logits=max(gap, 0), state=state, storage=bool(names), attributes=names)
            )
        return found

    def compare_twins(
        self, contexts: Contexts, twins_by_name: dict[str, Callable[[], Contexts]], items: list[RenderedItem]
    ) -> list[Reply | None]:
        """Each twin gets calls of its own: a context's last bits may depend on its place in a batch.

        Identical states give identical logits, and leave no difference for a repeat to explain, so neither is tried.
        """
        questions = [rendered.question.tokens for rendered in items]
        found: list[dict[str, Difference]] = [{} for _ in items]
        remainders = [{PLANTED: self.trace_of(contexts, index).remainder} for index in range(len(items))]
        logits: Tensor | None = None
        for name, make in twins_by_name.items():
            is_wanted = [name != REPEAT or not all(one.identical for one in own.values()) for own in found]
            if not any(is_wanted):
                continue
            differences = self.differences(contexts, twin := make())
            if not all(one.identical for one in differences):
                logits = self.logits_of(self.read(contexts, questions)) if logits is None else logits
                differences = self.differences(contexts, twin, (logits, self.logits_of(self.read(twin, questions))))
            for index, difference in compress(enumerate(differences), is_wanted):
                found[index][name], remainders[index][name] = difference, self.trace_of(twin, index).remainder
        finite = torch.tensor(self.are_finite(contexts)) & (logits is None or logits.isfinite().all(1).cpu())
        triples = zip(found, remainders, finite.tolist(), strict=True)
        return [Reply(twins=own, remainders=held, finite=is_finite) for own, held, is_finite in triples]

    def fresh_prefill(self, tokens: list[int], positions: list[int], call_sizes: list[int]) -> dict[Slot, Tensor]:
        """The state after the engine has read `tokens` from nothing. A call also ends at each gap in the positions."""
        gaps = [index for index in range(1, len(tokens)) if positions[index] != positions[index - 1] + 1]
        cache = self.engine.empty()
        for start, stop in pairwise(sorted({0, *gaps, *accumulate(call_sizes)})):
            self.engine.extend(cache, tokens[start:stop], positions[start])
        return dict(sorted(self.engine.tensors(cache).items()))

    def logits_after(self, snapshots: list[Snapshot], tokens: list[int]) -> Tensor:
        """After each of `tokens`, read on from each snapshot: [snapshots, tokens, vocabulary]."""
        return self.logits_along(self.joined(list(map(self.of_snapshot, snapshots))), tokens)

    def pace(self) -> Pace:
        return Pace(self._seconds_for(1, 1), self._seconds_for(1, _TIMED_TOKENS) / _TIMED_TOKENS, 1)

    def _seconds_for(self, contexts: int, tokens: int) -> float:
        empty, began = self.empty(contexts), time.perf_counter()
        self.logits_of(self.read(empty, [[at % self.info.vocabulary for at in range(3, 3 + tokens)]] * contexts)).cpu()
        return time.perf_counter() - began


def shared_opening(texts: list[list[int]]) -> int:
    """How many tokens all the texts begin with, leaving each at least one of its own."""
    return max(0, min(len(commonprefix(texts)), min(map(len, texts)) - 1))
