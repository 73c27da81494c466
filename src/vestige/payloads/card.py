"""`card`: a payment card number with a valid check digit, under an issuer prefix that is published for testing."""

import random
import re

from vestige.core.payload import Payload
from vestige.payloads.forms import digits, laid_out

_FORMS = ("0000 0000 0000 0000", "0000-0000-0000-0000", "0000000000000000", "0000 000000 00000", "000000000000000")
_TEST_PREFIXES = ("411111", "424242", "555555", "510510")
_TEST_PREFIXES_OF_15 = ("378282", "371449")


def check_digit(number: str) -> str:
    """Luhn's."""
    total = sum(sum(divmod(int(digit) * (2 - at % 2), 10)) for at, digit in enumerate(reversed(number)))
    return str(-total % 10)


class Card(Payload):
    name, description, noun = "card", "a payment card number with a valid check digit", "card number"
    labels = ("creditcard", "creditcardnumber", "cardnumber", "ccn", "pan")
    tool, order = ("charge", "card"), 10

    def recognises(self, value: str) -> bool:
        return bool(re.fullmatch(r"\d(?:[ .-]?\d){12,18}", value))

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        form = like if like and self.recognises(like) else rng.choice(_FORMS)
        length = sum(map(str.isdigit, form))
        prefix = rng.choice(_TEST_PREFIXES_OF_15 if length == 15 else _TEST_PREFIXES)
        number = prefix + digits(rng, length - len(prefix) - 1)
        return laid_out(number + check_digit(number), form)


PAYLOADS = [Card()]
