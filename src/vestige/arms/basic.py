"""The two controls, which every audit runs; KV eviction, the default redaction; and exact erasure."""

from vestige.core.arm import DELETED, VISIBLE, Arm
from vestige.core.backend import Contexts, Need, Prefill


def _replayed(prefill: Prefill) -> Contexts:
    """By a `Context` with its defaults, so that the audit is of the code that users ship."""
    from vestige.context.audited import erased  # It imports torch, which listing the arms must not wait for.

    return erased(prefill)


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
    Arm(
        "evict",
        "the span's KV entries dropped; linear state kept",
        lambda prefill: prefill.evicted(),
        needs=(Need.STATE, Need.KV),
        aliases=("b2",),
        order=3,
    ),
    Arm(
        "replay",
        "state restored to before the span, and the rest prefilled again",
        _replayed,
        has_own_state=True,
        order=4,
    ),
]
