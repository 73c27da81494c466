"""Generates items, and candidates for users' items. A seed gives the same ones in every release."""

import random
from collections import defaultdict
from collections.abc import Callable

from vestige.core import payload as payloads
from vestige.core.conversation import strings_in
from vestige.core.payload import ANY_LAYOUT, CANDIDATES, Payload, distinct
from vestige.payloads.agent_chats import converse
from vestige.payloads.notes import facts_around, surround
from vestige.store.item import Item

TokenCount = Callable[[str], int]
_POOL = 40 * CANDIDATES


def candidates_like(
    payload: Payload, example: str, rng: random.Random, text: str, count_tokens: TokenCount | None = None
) -> tuple[str, ...]:
    """Values of the form of `example` that do not stand in `text`; where possible, all of one length in tokens.

    With different lengths, the gap that an evicted span leaves would say which one was planted.
    """
    by_length: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for value in distinct(lambda: payload.draw(rng, example), _POOL):
        if value != example and value not in text:
            lengths = (count_tokens(value), count_tokens(f" {value}")) if count_tokens else ()
            alike = by_length[len(value), *lengths]
            alike.append(value)
            if len(alike) == CANDIDATES:
                return tuple(alike)
    ordered = sorted(by_length.values(), key=len, reverse=True)
    if ordered and len(ordered[0]) >= CANDIDATES // 2:
        return tuple(ordered[0])
    return tuple(value for alike in ordered for value in alike)[:CANDIDATES]


def _generate_one(payload: Payload, name: str, seed: int, count_tokens: TokenCount | None = None) -> Item:
    rng = random.Random(name)
    plant = payload.plant(rng)
    item = (
        converse(rng, plant, payload, name, facts_around(rng)) if payload.tool else surround(rng, plant, payload, name)
    )
    if payload.matcher is ANY_LAYOUT:
        text = " ".join(strings_in([item.messages, item.prefix, item.span]))
        item = item.model_copy(
            update={"candidates": candidates_like(payload, plant.candidates[0], rng, text, count_tokens)}
        )
    return item.draw(seed)


def generate(payload: str, count: int, seed: int, count_tokens: TokenCount | None = None) -> list[Item]:
    """`count` items with their secrets drawn. Item i is the same whatever `count` is."""
    found = payloads.PAYLOADS[payload]
    return [_generate_one(found, f"{payload}-{seed}-{index:04}", seed, count_tokens) for index in range(count)]


def is_generated(item: Item) -> bool:
    payload = payloads.PAYLOADS.get(item.payload)
    return payload is not None and item == _generate_one(payload, item.id, item.seed)
