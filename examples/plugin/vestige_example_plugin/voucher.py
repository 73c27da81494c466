"""A payload: `vestige audit --model carrier --payloads voucher`."""

import random

from vestige.plugins import Payload


class Voucher(Payload):
    name = "voucher"
    description = "a voucher of six capitals and digits"
    noun = "access code"  # The bundled models answer only to words that they were trained on.

    def draw(self, rng: random.Random, like: str | None = None) -> str:
        return "".join(rng.choices("ABCDEFGHJKLMNPQRSTUVWXYZ23456789", k=6))


VOUCHER = Voucher()
