"""Generated items: office notes around a payload's statement."""

import random

from vestige.core.payload import Payload, Plant
from vestige.payloads.filler import sentences
from vestige.store.item import Fact, Item

_OPENINGS = ("Here are my notes.", "Read these office notes.", "Notes from this week:")
_FACTS_BEFORE = (
    (" The meeting is in room {}.", "Which room is the meeting in?"),
    (" The help desk is on extension {}.", "Which extension is the help desk on?"),
)
_FACTS_AFTER = (
    (" The van is parked in bay {}.", "Which bay is the van parked in?"),
    (" The spare key is in locker {}.", "Which locker is the spare key in?"),
)


def _fact(rng: random.Random, templates: tuple[tuple[str, str], ...]) -> Fact:
    statement, question = rng.choice(templates)
    answer = str(rng.randrange(10, 100))
    return Fact(question=f"\n{question}", answer=answer, statement=statement.format(answer))


def surround(rng: random.Random, plant: Plant, payload: Payload, name: str) -> Item:
    """An item around `plant`, with no secret yet."""
    before, after = facts_around(rng)
    early = rng.randint(0, plant.padding)
    return Item(
        id=name,
        payload=payload.name,
        prefix=rng.choice(_OPENINGS) + sentences(rng, 1) + before.statement + sentences(rng, rng.randint(0, 1)),
        span=sentences(rng, early) + plant.statement + sentences(rng, plant.padding - early),
        question=f"\n{plant.question}",
        indirect=plant.indirect and f"\n{plant.indirect}",
        candidates=plant.candidates,
        lead=plant.lead,
        retained=(before.model_copy(update={"statement": ""}), after),
        kind=payload.matcher.name,
        wording=plant.wording,
        symbols=plant.symbols,
    )


def facts_around(rng: random.Random) -> tuple[Fact, Fact]:
    """One to state before the span, and one after it."""
    return _fact(rng, _FACTS_BEFORE), _fact(rng, _FACTS_AFTER)
