"""KV eviction, the default redaction."""

from vestige.core.arm import Arm
from vestige.core.backend import Need

ARMS = [
    Arm(
        "evict",
        "the span's KV entries dropped; linear state kept",
        lambda prefill: prefill.evicted(),
        needs=(Need.STATE, Need.KV),
        aliases=("b2",),
        order=3,
    )
]
