"""The two controls, which every audit runs."""

from vestige.core.arm import DELETED, VISIBLE, Arm

ARMS = [
    Arm(
        VISIBLE,
        "nothing redacted: the positive control",
        lambda prefill: prefill.visible(),
        needs=(),
        aliases=("a",),
        gets_verdict=False,
        order=1,
    ),
    Arm(
        DELETED,
        "a context that never held the span: the negative control",
        lambda prefill: prefill.deleted(),
        needs=(),
        aliases=("c",),
        gets_verdict=False,
        order=2,
    ),
]
