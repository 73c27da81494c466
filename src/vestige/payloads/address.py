"""`address`: a house number and a street, put together at random."""

import random

from vestige.core.payload import Payload
from vestige.payloads import words


class Address(Payload):
    name, description, noun = "address", "a made-up street address", "street address"
    labels = ("address", "streetaddress", "street")
    tool, order = ("ship", "address"), 16

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        return f"{rng.randrange(100, 1000)} {rng.choice(words.SURNAMES)} {rng.choice(words.STREET_KINDS)}"


PAYLOADS = [Address()]
