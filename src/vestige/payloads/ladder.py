"""`bits:1` to `bits:80`: secrets of independent symbols, to measure how many bits come back."""

import random

from vestige.core.payload import Payload, Plant
from vestige.payloads import words
from vestige.payloads.label import ONE_OF_FEW
from vestige.store.item import SECRET, Fact

BITS = (1, 2, 4, 8, 16, 32, 48, 64, 80)


class Ladder(Payload):
    noun, matcher, order = "dial", ONE_OF_FEW, 90
    description = "that many bits, as dials of up to 4 bits each"

    def __init__(self, bits: int) -> None:
        self.name, self.bits = f"bits:{bits}", bits

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        return rng.choice(words.SYMBOLS[: 2 ** min(self.bits, 4)])

    def plant(self, rng: random.Random) -> Plant:
        """One of the symbols, chosen at random, is the item's own secret."""
        alphabet = tuple(words.SYMBOLS[: 2 ** min(self.bits, 4)])
        dials = words.DIALS[: max(1, self.bits // 4)]
        settings = {dial: rng.choice(alphabet) for dial in dials} | {rng.choice(dials): SECRET}
        facts = {
            dial: Fact(question=f"\nWhat does the {dial} dial read?", answer=symbol, lead=f"The {dial} dial reads ")
            for dial, symbol in settings.items()
        }
        own = next(fact for fact in facts.values() if fact.answer == SECRET)
        statement = f" The dials read: {', '.join(f'{dial} {symbol}' for dial, symbol in settings.items())}."
        padding = 8 - len(dials) // 3
        question = own.question.lstrip()
        return Plant(statement, question, None, own.lead, alphabet, padding, symbols=tuple(facts.values()))


PAYLOADS = list(map(Ladder, BITS))
