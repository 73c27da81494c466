"""Compares two batches of contexts bit for bit."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, starmap

import torch
from torch import Tensor

from vestige.backends.transformers.engine import Engine
from vestige.backends.transformers.state import State
from vestige.checks.bits import SAME, distances, have_same_bits
from vestige.core.backend import Reply
from vestige.core.rendered import PLANTED, REPEAT
from vestige.store.records import Difference


def compare_states(first: State, second: State, logits: tuple[Tensor, Tensor] | None = None) -> list[Difference]:
    """For each context: every bit of the two states, and of their `logits` if those are given."""
    parts: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for slot, tensor in first.linear.items():
        parts.setdefault(f"{slot.layer}/{slot.kind}", []).append((tensor, second.linear[slot]))
    for layer, kv in first.kv.items():
        parts[f"{layer}/kv"] = list(zip(vars(kv).values(), vars(second.kv[layer]).values(), strict=True))
    if have_same_bits(chain.from_iterable(parts.values())):
        parts = {}
    largest = {name: torch.stack([*starmap(distances, pairs)]).amax(0).tolist() for name, pairs in parts.items()}

    differences = []
    for index, gap in enumerate(distances(*logits).tolist() if logits else [SAME] * len(first)):
        state = {name: found[index] for name, found in largest.items() if found[index] != SAME}
        attributes = first.trace(index).remainder.differences(second.trace(index).remainder)
        attributes += ["next_position"] * (first.next_positions[index] != second.next_positions[index])
        differences.append(
            Difference(
                identical=gap == SAME and not state and not attributes,
                logits=max(gap, 0),
                state=state,
                storage=bool(attributes),
                attributes=attributes,
            )
        )
    return differences


def _are_finite(tensors: Iterable[Tensor]) -> list[bool]:
    return torch.stack([tensor.isfinite().flatten(1).all(1).cpu() for tensor in tensors]).all(0).tolist()


def compare(
    engine: Engine, contexts: State, twins: dict[str, Callable[[], State]], questions: list[list[int]]
) -> Iterator[Reply]:
    """Each twin gets calls of its own: a context's last bits depend on its place in a batch and its neighbours.

    Identical states give identical logits, and leave no difference for a repeat to explain, so neither is tried.
    """
    found: list[dict[str, Difference]] = [{} for _ in questions]
    remainders = [{PLANTED: contexts.trace(index).remainder} for index in range(len(questions))]
    logits: list[Tensor] = []
    for name, make in twins.items():
        is_wanted = [name != REPEAT or not all(one.identical for one in own.values()) for own in found]
        if not any(is_wanted):
            continue
        twin = make()
        for index, held in enumerate(remainders):
            held[name] = twin.trace(index).remainder
        differences = compare_states(contexts, twin)
        if not all(one.identical for one in differences):
            logits = logits or [engine.prefill_with_logits(contexts, questions)[1]]
            differences = compare_states(contexts, twin, (logits[0], engine.prefill_with_logits(twin, questions)[1]))
        for own, difference in compress(zip(found, differences, strict=True), is_wanted):
            own[name] = difference

    entries = (part for kv in contexts.kv.values() for part in (kv.keys, kv.values))
    finite = _are_finite([*logits, *contexts.linear.values(), *entries])
    for own, held, is_finite in zip(found, remainders, finite, strict=True):
        yield Reply(twins=own, remainders=held, finite=is_finite)
