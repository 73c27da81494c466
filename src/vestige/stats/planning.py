"""How many items a bound or a detection needs."""

from collections.abc import Callable

import numpy as np
from scipy import special

from vestige import limits
from vestige.errors import VestigeError
from vestige.stats import exact

# Exact power is a sawtooth in N, so one lucky N is not enough.
_STEADY = 10


def _smallest(is_enough: Callable[[int], bool]) -> int:
    n, run = 1, 0
    while n <= limits.ITEMS:
        run = run + 1 if is_enough(n) else 0
        if run == _STEADY:
            return n - _STEADY + 1
        n += 1 if run else 1 + n // 100
    raise VestigeError(f"that needs more than the limit of {limits.ITEMS:,} items")


def n_for_bound(chance: float, bound: float, power: float) -> int:
    """So that, with no leak, the excess over chance gets an upper bound of at most `bound` with that `power`."""

    def is_enough(n: int) -> bool:
        hits = np.arange(n)
        allowed = int((special.betaincinv(hits + 1, n - hits, 0.95) <= chance + bound).sum())
        return 1 - exact.binomial_tail(allowed, n, chance) >= power

    return _smallest(is_enough)


def n_for_power(chance: float, excess: float, power: float, alpha: float) -> int:
    """So that the leak test rejects at `alpha` with that `power` when hits exceed chance by `excess`."""
    return _smallest(lambda n: exact.power(n, chance, min(1.0, chance + excess), alpha) >= power)
