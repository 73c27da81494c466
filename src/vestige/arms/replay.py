"""Exact erasure."""

from vestige.core.arm import Arm

ARMS = [
    Arm(
        "replay",
        "state restored to before the span, and the rest prefilled again",
        lambda prefill: prefill.replayed(),
        has_own_state=True,
        order=4,
    )
]
