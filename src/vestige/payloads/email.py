"""`email`: an address at a domain that is reserved for examples."""

import random
import re

from vestige.core.payload import Payload
from vestige.payloads.forms import same_classes

_FORMS = ("a0a0a0", "a0a0.a0a", "a0a_a0a0")
"""Letters and digits take turns, so that most tokenizers give every address the same number of tokens."""


class Email(Payload):
    name, description, noun = "email", "an email address at example.com, .org or .net", "email address"
    labels = ("email", "emailaddress", "mail")
    tool, order = ("send_mail", "to"), 11

    def recognises(self, value: str) -> bool:
        return bool(re.fullmatch(r"[^@\s]+@[^@\s]+\.\w+", value))

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        local = like.partition("@")[0] if like and self.recognises(like) else rng.choice(_FORMS)
        return f"{same_classes(rng, local)}@example.{rng.choice(('com', 'org', 'net'))}"


PAYLOADS = [Email()]
