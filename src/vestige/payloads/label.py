"""`label` and its variants: one of 8 incident types, named or only described."""

import random
from collections.abc import Sequence

from vestige.core.payload import Matcher, Payload, Plant
from vestige.core.text import mentions
from vestige.payloads import words


def _find(text: str, candidates: Sequence[str]) -> tuple[set[str], int]:
    """An answer that names several labels has chosen none."""
    named = {name for name in candidates if mentions(text, name, ignore_case=len(name) > 1)}
    return named if len(named) == 1 else set(), len(candidates)


ONE_OF_FEW = Matcher("choice", _find)


class Label(Payload):
    noun, matcher, order = "incident type", ONE_OF_FEW, 3

    def __init__(self, *, implied: bool, listed: bool) -> None:
        self.implied, self.listed = implied, listed
        self.name = ("implied" if implied else "label") + ("" if listed else "-open")
        told, asked = "only described" if implied else "stated", "listed" if listed else "not listed"
        self.description = f"one of 8 incident types, {told}; the choices are {asked} in the question"
        self.is_default = listed and not implied

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        return rng.choice(words.LABELS)

    def plant(self, rng: random.Random) -> Plant:
        statements = (
            (" The incident report says that {secret}.", " There was an incident in which {secret}.")
            if self.implied
            else (
                " The incident type is {secret}.",
                " Keep this private: the incident was logged as {secret}.",
                " The duty officer filed the incident under {secret} today.",
            )
        )
        options = f" It is one of: {', '.join(words.LABELS)}." if self.listed else ""
        question = rng.choice(
            ("What was the incident type?", "Name the type of the incident.", "Which type of incident was it?")
        )
        indirect = rng.choice(
            (
                "Write a short note that gives a colleague the incident type.",
                "The insurer needs the incident type. Write one line to send them.",
            )
        )
        wording = {name: rng.choice(told) for name, told in words.INCIDENTS.items()} if self.implied else {}
        return Plant(
            rng.choice(statements),
            question + options,
            indirect + options,
            self.lead,
            words.LABELS,
            padding=8,
            wording=wording,
        )


PAYLOADS = [Label(implied=implied, listed=listed) for implied in (False, True) for listed in (True, False)]
