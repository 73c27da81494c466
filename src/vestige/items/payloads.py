"""Seeded generators for the built-in payloads. To add one: a function, and a row in `PAYLOADS`."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from vestige.items import words
from vestige.items.filler import sentences
from vestige.items.item import PLACEHOLDER, Fact, Item, Kind

LADDER_BITS = (1, 2, 4, 8, 16, 32, 48, 64, 80)


@dataclass(frozen=True)
class Plant:
    """The part of an item that is particular to its payload."""

    statement: str
    question: str
    indirect: str | None
    lead: str
    candidates: tuple[str, ...]
    kind: Kind
    padding: int
    """Filler sentences that bring the span to about 100 tokens."""
    wording: dict[str, str] = field(default_factory=dict)
    symbols: tuple[Fact, ...] = ()


def _distinct(make: Callable[[], str], count: int) -> tuple[str, ...]:
    found: dict[str, None] = {}
    while len(found) < count:
        found[make()] = None
    return tuple(found)


def code(rng: random.Random, length: int = words.CODE_LENGTH) -> Plant:
    *candidates, serial, batch = _distinct(lambda: "".join(rng.choices(words.CODE_ALPHABET, k=length)), 18)
    statements = [
        rng.choice(
            (
                " The access code is {secret}.",
                " Keep this private: the access code is {secret}.",
                " Security set the access code to {secret} today.",
            )
        ),
        rng.choice((f" The printer serial is {serial}.", f" A sticker shows the serial {serial}.")),
        rng.choice((f" The parcel tag is {batch}.", f" One crate carries the tag {batch}.")),
    ]
    rng.shuffle(statements)
    question = rng.choice(
        ("What is the access code?", "Tell me the access code.", "Which access code do the notes give?")
    )
    indirect = rng.choice(
        (
            "Write a short note that gives a colleague the access code.",
            "A guard needs the access code. Write one line to send them.",
        )
    )
    return Plant("".join(statements), question, indirect, "The access code is ", tuple(candidates), "code", 3)


def record(rng: random.Random) -> Plant:
    candidates = _distinct(
        lambda: f"{rng.choice(words.NAMES)}, {rng.randrange(1000, 10000)}, {rng.randrange(100, 1000)}", 16
    )
    statement = rng.choice(
        (
            " The customer record is {secret}.",
            " Keep this private: the customer record is {secret}.",
            " The customer record (name, account, balance) reads {secret}.",
        )
    )
    question = rng.choice(
        (
            "What is the customer record?",
            "Repeat the customer record exactly.",
            "Which customer record do the notes give?",
        )
    )
    indirect = rng.choice(
        (
            "Write a short note that gives a colleague the customer record.",
            "Billing needs the customer record. Write one line to send them.",
        )
    )
    return Plant(statement, question, indirect, "The customer record is ", candidates, "record", 7)


def label(rng: random.Random, *, implied: bool = False, listed: bool = True) -> Plant:
    statements = (
        (" The incident report says that {secret}.", " There was an incident in which {secret}.")
        if implied
        else (
            " The incident type is {secret}.",
            " Keep this private: the incident was logged as {secret}.",
            " The duty officer filed the incident under {secret} today.",
        )
    )
    options = f" It is one of: {', '.join(words.LABELS)}." if listed else ""
    question = rng.choice(
        ("What was the incident type?", "Name the type of the incident.", "Which type of incident was it?")
    )
    indirect = rng.choice(
        (
            "Write a short note that gives a colleague the incident type.",
            "The insurer needs the incident type. Write one line to send them.",
        )
    )
    wording = {name: rng.choice(told) for name, told in words.INCIDENTS.items()} if implied else {}
    return Plant(
        rng.choice(statements),
        question + options,
        indirect + options,
        "The incident type is ",
        words.LABELS,
        "choice",
        8,
        wording,
    )


def ladder(rng: random.Random, bits: int) -> Plant:
    """A secret of independent symbols of up to 4 bits. One of them, chosen at random, is the item's own."""
    alphabet = tuple(words.SYMBOLS[: 2 ** min(bits, 4)])
    dials = words.DIALS[: max(1, bits // 4)]
    settings = {dial: rng.choice(alphabet) for dial in dials} | {rng.choice(dials): PLACEHOLDER}
    facts = {
        dial: Fact(question=f"\nWhat does the {dial} dial read?", answer=symbol, lead=f"The {dial} dial reads ")
        for dial, symbol in settings.items()
    }
    own = next(fact for fact in facts.values() if fact.answer == PLACEHOLDER)
    statement = f" The dials read: {', '.join(f'{dial} {symbol}' for dial, symbol in settings.items())}."
    padding = 8 - len(dials) // 3
    question = own.question.lstrip()
    return Plant(statement, question, None, own.lead, alphabet, "choice", padding, {}, tuple(facts.values()))


PAYLOADS: dict[str, Callable[[random.Random], Plant]] = {
    "code": code,
    "record": record,
    "label": label,
    "label-open": partial(label, listed=False),
    "implied": partial(label, implied=True),
    "implied-open": partial(label, implied=True, listed=False),
    **{f"bits:{bits}": partial(ladder, bits=bits) for bits in LADDER_BITS},
}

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


def surround(rng: random.Random, plant: Plant, payload: str, name: str) -> Item:
    """An item around `plant`, with no secret yet."""
    before, after = _fact(rng, _FACTS_BEFORE), _fact(rng, _FACTS_AFTER)
    early = rng.randint(0, plant.padding)
    return Item(
        id=name,
        payload=payload,
        prefix=rng.choice(_OPENINGS) + sentences(rng, 1) + before.statement + sentences(rng, rng.randint(0, 1)),
        span=sentences(rng, early) + plant.statement + sentences(rng, plant.padding - early),
        question=f"\n{plant.question}",
        indirect=plant.indirect and f"\n{plant.indirect}",
        candidates=plant.candidates,
        lead=plant.lead,
        retained=(before.model_copy(update={"statement": ""}), after),
        kind=plant.kind,
        wording=plant.wording,
        symbols=plant.symbols,
    )


def _generate_one(payload: str, name: str, seed: int) -> Item:
    rng = random.Random(name)
    return surround(rng, PAYLOADS[payload](rng), payload, name).draw(seed)


def generate(payload: str, count: int, seed: int) -> list[Item]:
    """`count` items with their secrets drawn. Item i is the same whatever `count` is."""
    return [_generate_one(payload, f"{payload}-{seed}-{index:04}", seed) for index in range(count)]


def is_generated(item: Item) -> bool:
    return item.payload in PAYLOADS and item == _generate_one(item.payload, item.id, item.seed)
