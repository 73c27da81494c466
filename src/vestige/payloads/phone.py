"""`phone`: a number from 555-0100 to 555-0199, or from 07700 900000 on. Both ranges are reserved for fiction."""

import random
import re

from vestige.core.payload import Payload
from vestige.payloads.forms import digits, laid_out

_FORMS = ("(000) 000-0000", "000-000-0000", "+1 000 000 0000", "000.000.0000")


class Phone(Payload):
    name, description, noun = "phone", "a phone number from a range that is reserved for fiction", "phone number"
    labels = ("phone", "phonenumber", "telephone", "telephonenum", "telephonenumber", "tel", "mobile")
    tool, order = ("send_text", "number"), 12

    def recognises(self, value: str) -> bool:
        return bool(
            re.fullmatch(r"\+\d[\d ().-]{7,17}\d|(1[ .-])?\(?\d{3}\)?[ .-]?\d{3}[ .-]\d{4}|07\d{3} ?\d{6}", value)
        )

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        form = re.sub(r"[^\W\d]", "", like or "").strip()
        count = sum(map(str.isalnum, form))
        if count < 7:
            form = rng.choice(_FORMS)
            count = sum(map(str.isalnum, form))
        american = f"{rng.randrange(2, 10)}{rng.randrange(9)}{rng.randrange(10)}55501{digits(rng, 2)}"
        british = f"7700900{digits(rng, 3)}"
        if count == 12:
            return laid_out(f"44{british}", form)
        if count == 11:
            return laid_out(f"0{british}" if form.startswith("0") else f"1{american}", form)
        return laid_out(american.rjust(count, "1")[-count:], form)


PAYLOADS = [Phone()]
