"""Exact bounds and tests. Only `scipy.special` is used: `scipy.stats` takes a second to import."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

Floats = NDArray[np.float64]
RESAMPLES = 10_000


def upper_bound(hits: float, n: int, level: float = 0.95) -> float:
    """One-sided Clopper-Pearson."""
    return 1.0 if hits >= n else float(special.betaincinv(hits + 1, n - hits, level))


def lower_bound(hits: float, n: int, level: float = 0.95) -> float:
    return 1 - upper_bound(n - hits, n, level)


def binomial_tail(hits: int, n: int, chance: float) -> float:
    """The probability of at least `hits`."""
    return 1.0 if hits <= 0 else 0.0 if hits > n else float(special.betainc(hits, n - hits + 1, chance))


def poisson_binomial_tail(hits: int, chances: Sequence[float]) -> float:
    """The probability of at least `hits`, where each trial has its own chance."""
    live = [chance for chance in chances if chance > 0]
    if hits > len(live) or len(set(live)) <= 1:
        return binomial_tail(hits, len(live), live[0] if live else 0.0)
    shares = np.ones(1)
    for chance in live:
        shares = np.convolve(shares, [1 - chance, chance])
    return min(1.0, float(shares[hits:].sum()))


def mcnemar(only_first: int, only_second: int) -> float:
    """One-sided and exact: is the first right more often than the second?"""
    return binomial_tail(only_first, only_first + only_second, 0.5)


def fisher(hits: int, n: int, other_hits: int, other_n: int) -> float:
    """One-sided and exact: is the first rate higher than the other?"""
    total = hits + other_hits
    ways = sum(math.comb(n, own) * math.comb(other_n, total - own) for own in range(hits, min(n, total) + 1))
    return ways / math.comb(n + other_n, total)


def _wilson(hits: int, n: int, z: float) -> tuple[float, float]:
    half = z * math.sqrt(hits * (n - hits) / n + z * z / 4)
    return (hits + z * z / 2 - half) / (n + z * z), (hits + z * z / 2 + half) / (n + z * z)


def newcombe(both: int, only_first: int, only_second: int, neither: int) -> tuple[float, float]:
    """One-sided 95% lower and upper bounds on a paired difference of rates, by Newcombe's method 10."""
    n, z = both + only_first + only_second + neither, float(special.ndtri(0.95))
    first, second = both + only_first, both + only_second
    (low1, high1), (low2, high2) = _wilson(first, n, z), _wilson(second, n, z)
    spread, cross = first * (n - first) * second * (n - second), both * neither - only_first * only_second
    phi = (max(cross - n / 2, 0) if cross > 0 else cross) / math.sqrt(spread) if spread else 0.0

    def combined(a: float, b: float) -> float:
        return math.sqrt(max(0.0, a * a - 2 * phi * a * b + b * b))

    rate1, rate2 = first / n, second / n
    return rate1 - rate2 - combined(rate1 - low1, high2 - rate2), rate1 - rate2 + combined(high1 - rate1, rate2 - low2)


def holm(ps: Sequence[float]) -> list[float]:
    adjusted, highest = [1.0] * len(ps), 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        highest = adjusted[index] = min(1.0, max(highest, (len(ps) - rank) * ps[index]))
    return adjusted


def redraw_test(scores: Sequence[Floats], planted: Sequence[int]) -> float:
    """Two-sided p for the sum of each item's planted score, had each been drawn again from its `scores`.

    Scores are first rounded to a grid that does not depend on the draw, so the distribution is exact.
    """
    widest = max(float(np.ptp(row)) for row in scores)
    if not widest:
        return 1.0
    levels = min(128, max(4, 40_000 // len(scores)))
    shares, observed = np.ones(1), 0
    for row, index in zip(scores, planted, strict=True):
        grid = np.rint((row - row.min()) / widest * levels).astype(int)
        shares, observed = np.convolve(shares, np.bincount(grid) / len(grid)), observed + int(grid[index])
    return min(1.0, 2 * float(min(shares[observed:].sum(), shares[: observed + 1].sum())))


def _raw(seed: int, rows: int, n: int) -> NDArray[np.uint64]:
    # numpy keeps a bit generator's stream fixed between releases, but not that of its sampling methods.
    return np.random.PCG64([n, seed]).random_raw((rows, n))


@lru_cache(maxsize=4)
def _resampled_counts(n: int, first: int, rows: int) -> Floats:
    picks = (_raw(first, rows, n) % np.uint64(n)).astype(np.int64) + n * np.arange(rows)[:, None]
    return np.bincount(picks.ravel(), minlength=rows * n).reshape(rows, n).astype(np.float64)


def resamples(n: int) -> list[tuple[int, int]]:
    """Blocks, as (first, rows), that make up the seeded resamples without filling memory."""
    rows = max(1, min(RESAMPLES, 4_000_000 // n))
    return [(first, min(rows, RESAMPLES - first)) for first in range(0, RESAMPLES, rows)]


def bootstrap(values: ArrayLike) -> tuple[float, float]:
    """The 95% percentile interval of the mean, over items."""
    data = np.asarray(values, dtype=np.float64)
    means = np.concatenate([_resampled_counts(len(data), *block) @ data for block in resamples(len(data))]) / len(data)
    low, high = np.percentile(means, [2.5, 97.5])
    return float(low), float(high)


def auc(members: Floats, others: Floats) -> tuple[float, float, float]:
    """The area under the ROC curve and its 95% interval, resampling each item's two scores together."""
    n, order = len(members), np.argsort(others)
    below, up_to = (
        np.searchsorted(others[order], members, "left"),
        np.searchsorted(others[order], members, "right"),
    )

    def areas(counts: Floats) -> Floats:
        running = np.pad(counts[:, order].cumsum(1), ((0, 0), (1, 0)))
        return np.asarray((counts * (running[:, below] + running[:, up_to])).sum(1) / (2 * n * n))

    low, high = np.percentile(
        np.concatenate([areas(_resampled_counts(n, *block)) for block in resamples(n)]), [2.5, 97.5]
    )
    return float(areas(np.ones((1, n)))[0]), float(low), float(high)


@lru_cache(maxsize=2)
def _signs(n: int, first: int, rows: int) -> Floats:
    return (_raw(RESAMPLES + first, rows, n) % np.uint64(2)).astype(np.float64) * 2 - 1


def sign_flip(differences: Floats) -> tuple[float, float]:
    """The shares of random sign flips whose mean is at least as far from zero as this one's, and as close."""
    n, observed = len(differences), abs(float(differences.sum()))
    sums = np.abs(np.concatenate([_signs(n, *block) @ differences for block in resamples(n)]))
    slack = 1e-12 * float(np.abs(differences).sum())
    far, close = (sums >= observed - slack).sum(), (sums <= observed + slack).sum()
    return float(1 + far) / (1 + RESAMPLES), float(1 + close) / (1 + RESAMPLES)


def permutations(n: int, block: int, rows: int) -> NDArray[np.intp]:
    return np.argsort(_raw(2 * RESAMPLES + block, rows, n), axis=1, kind="stable")


def leaked_bits(hits: int, n: int, candidates: float) -> float:
    """A lower bound on min-entropy leakage."""
    return math.log2(max(1.0, candidates * lower_bound(hits, n)))


def fano_bits(accuracy: float, candidates: int) -> float:
    """The least information about a uniform symbol that guessing it this often needs."""
    if accuracy <= 1 / candidates:
        return 0.0
    entropy = float(special.entr(accuracy) + special.entr(1 - accuracy)) / math.log(2)
    return max(0.0, math.log2(candidates) - entropy - (1 - accuracy) * math.log2(candidates - 1))


def gap_recovered(visible: float, arm: float, deleted: float) -> float | None:
    return (arm - deleted) / (visible - deleted) if abs(visible - deleted) > 1e-6 else None


def power(n: int, chance: float, rate: float, alpha: float) -> float:
    """How often the exact test at `alpha` rejects `chance` when hits come at `rate`."""
    hits = np.arange(1, n + 1)
    enough = hits[special.betainc(hits, n - hits + 1, chance) <= alpha]
    return binomial_tail(int(enough[0]), n, rate) if len(enough) else 0.0
