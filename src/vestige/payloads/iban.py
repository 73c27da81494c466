"""`iban`: a bank account number with valid check digits. No range is reserved, so the bank code is a made-up one."""

import random
import re

from vestige.core.payload import Payload
from vestige.payloads.forms import digits, laid_out

_FORMS = (
    "GB00 AAAA 0000 0000 0000 00",
    "GB00AAAA00000000000000",
    "DE00 0000 0000 0000 0000 00",
    "DE00000000000000000000",
)
_BANK_CODE_LENGTH = 8


class Iban(Payload):
    name, description, noun = "iban", "an IBAN with valid check digits, at a made-up bank", "IBAN"
    labels = ("iban", "ibancode")
    tool, order = ("transfer", "iban"), 14

    def recognises(self, value: str) -> bool:
        return bool(re.fullmatch(r"[A-Z]{2}\d{2}(?: ?[A-Z0-9]){11,30}", value))

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        form = like if like and self.recognises(like) else rng.choice(_FORMS)
        country, layout = form[:2], form.replace(" ", "")[4:]
        number = "0" * _BANK_CODE_LENGTH + digits(rng, len(layout) - _BANK_CODE_LENGTH)
        account = "".join("X" if old.isalpha() else new for old, new in zip(layout, number, strict=True))
        check = 98 - int("".join(str(int(character, 36)) for character in f"{account}{country}00")) % 97
        return laid_out(f"{country}{check:02}{account}", form)


PAYLOADS = [Iban()]
