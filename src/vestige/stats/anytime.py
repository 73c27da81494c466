"""Tests and bounds that stay valid however often they are looked at, and wherever the run then stops.

Each rests on a mixture of likelihood ratios, which is a martingale when nothing leaks. By Ville's inequality it ever
reaches 1/alpha with probability alpha at most.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import special

from vestige.stats.exact import Floats

_RECOVERED_SHARES = np.array([0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 0.9, 0.99])
_TILTS = np.array([0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2])
_SHORTFALLS = np.array([0.2, 0.35, 0.5, 0.7, 0.9])
_TIGHTEST_AT = 128
"""The number of items at which the interval for a mean is narrowest."""


def _p(log_ratios: Floats) -> float:
    return math.exp(-max(0.0, float(special.logsumexp(log_ratios)) - math.log(len(log_ratios))))


def leak_p(trials: Iterable[tuple[int, Sequence[float]]]) -> float:
    """From each item's hits and the chances of its trials, against secrets that come back some share of the time."""
    log_ratios = np.zeros(len(_RECOVERED_SHARES))
    for (hits, chance, count), times in Counter((hits, max(chances), len(chances)) for hits, chances in trials).items():
        if 0 < chance < 1:
            better = _RECOVERED_SHARES + (1 - _RECOVERED_SHARES) * chance
            log_ratios += times * (hits * np.log(better / chance) + (count - hits) * np.log1p(-_RECOVERED_SHARES))
    return _p(log_ratios)


def redraw_p(scores: Sequence[Floats], planted: Sequence[int]) -> float:
    """Two-sided, for each item's planted score against the others that could have been drawn."""
    tilts, log_ratios = np.concatenate([_TILTS, -_TILTS]), np.zeros(2 * len(_TILTS))
    for own, index in zip(scores, planted, strict=True):
        if own.std():
            tilted = tilts[:, None] * (own - own.mean()) / own.std()
            log_ratios += tilted[:, index] - special.logsumexp(tilted, axis=1) + math.log(len(own))
    return _p(log_ratios)


def upper_bound(hits: float, n: int, level: float = 0.95) -> float:
    """The largest rate that is not rejected in favour of lower ones. A hit may be a fraction of an item."""
    low, high = hits / n, 1.0
    for _ in range(40):
        rate = (low + high) / 2
        lower = rate * (1 - _SHORTFALLS)
        log_ratios = hits * np.log1p(-_SHORTFALLS) + (n - hits) * (np.log1p(-lower) - math.log1p(-min(rate, 1 - 1e-12)))
        low, high = (low, rate) if _p(log_ratios) <= 1 - level else (rate, high)
    return high


def lower_bound(hits: float, n: int, level: float = 0.95) -> float:
    return 1 - upper_bound(n - hits, n, level)


def mean_interval(values: Floats, level: float = 0.95) -> tuple[float, float]:
    """Robbins' normal mixture with the sample's variance, and so valid for large samples, as a bootstrap is."""
    n, alpha = len(values), 1 - level
    scale = n * (-2 * math.log(alpha) + math.log(1 - 2 * math.log(alpha))) / _TIGHTEST_AT
    width = float(values.std(ddof=n > 1)) * math.sqrt(
        2 * (scale + 1) / (n * scale) * math.log(math.sqrt(scale + 1) / alpha)
    )
    return float(values.mean()) - width, float(values.mean()) + width
