"""`name`: a given name and a surname, put together at random."""

import random

from vestige.core.payload import Payload
from vestige.payloads import words


class Name(Payload):
    name, description, noun = "name", "a made-up full name", "full name"
    labels = ("name", "person", "per", "fullname", "personname", "firstname", "lastname", "givenname", "surname")
    tool, order = ("find_customer", "name"), 15

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        if like and len(like.split()) == 1:
            return rng.choice(words.NAMES + words.SURNAMES)
        return f"{rng.choice(words.NAMES)} {rng.choice(words.SURNAMES)}"


PAYLOADS = [Name()]
