"""Exact erasure, by a `Context` with its defaults, so that the audit is of the code that users ship."""

from vestige.core.arm import Arm
from vestige.core.backend import Contexts, Need, Prefill


def _replayed(prefill: Prefill) -> Contexts:
    from vestige.context.audited import erased  # It imports torch, which listing the arms must not wait for.

    return erased(prefill)


ARMS = [
    Arm(
        "replay",
        "state restored to before the span, and the rest prefilled again",
        _replayed,
        (Need.STATE,),
        has_own_state=True,
        order=4,
    )
]
