"""`api-key`: random characters behind a prefix such as sk-."""

import random
import re

from vestige.core.payload import Payload
from vestige.payloads.forms import same_classes

_PREFIX = re.compile(r"(sk|pk|rk)[-_]((test|live|proj|ant)[-_])?|gh[pousr]_|hf_|xox[abp]-|AKIA|AIza")
"""These say who issues a key, and are no part of the secret."""
_FORMS = ("sk-test-a0a0a0a0a0a0a0a0", "sk-test-A0a0A0a0A0a0A0a0")


class ApiKey(Payload):
    name, description, noun = "api-key", "an API key of random characters", "API key"
    labels = ("apikey", "accesstoken", "secretkey")
    tool, order = ("connect", "key"), 13

    def recognises(self, value: str) -> bool:
        return bool(_PREFIX.match(value)) and len(value) >= 16

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        form = like or rng.choice(_FORMS)
        prefix = found[0] if (found := _PREFIX.match(form)) else ""
        return prefix + same_classes(rng, form.removeprefix(prefix))


PAYLOADS = [ApiKey()]
