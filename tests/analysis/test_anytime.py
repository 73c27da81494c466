"""By simulation: the error rates hold when a run is looked at again and again, and stops when it likes."""

import numpy as np
import pytest
from made_up import audit_rows, summarise
from scipy import stats

from vestige.analysis import stopping
from vestige.stats import anytime
from vestige.store.settings import Settings

RUNS = 400


def allowed(rate):
    """The most errors in `RUNS` that are in keeping with `rate`."""
    return stats.binom.ppf(0.999, RUNS, rate)


def errors(draw, is_wrong):
    rng = np.random.default_rng(0)
    samples = [draw(rng, stopping.LOOKS[-1]) for _ in range(RUNS)]
    return sum(any(is_wrong(sample[:look]) for look in stopping.LOOKS) for sample in samples)


def hits(rate):
    return lambda rng, n: rng.random(n) < rate


def test_the_leak_test_holds_its_level_where_the_fixed_one_would_not():
    def rejects(sample):
        return anytime.leak_p((hit, [1 / 8]) for hit in sample.tolist()) <= 0.05

    assert errors(hits(1 / 8), rejects) <= allowed(0.05)
    assert errors(hits(1 / 8), lambda some: stats.binom.sf(some.sum() - 1, len(some), 1 / 8) <= 0.05) > allowed(0.05)
    assert errors(hits(1 / 4), rejects) > 0.95 * RUNS


@pytest.mark.parametrize("rate", [0.03, 0.2])
def test_the_upper_bound_covers(rate):
    bounds = {}

    def is_too_low(sample):
        key = int(sample.sum()), len(sample)
        return (bounds.get(key) or bounds.setdefault(key, anytime.upper_bound(*key))) < rate

    assert errors(hits(rate), is_too_low) <= allowed(0.05)
    assert anytime.upper_bound(400 * rate, 400) < rate + 0.07


def test_the_interval_for_a_mean_covers():
    def misses(sample):
        low, high = anytime.mean_interval(sample)
        return len(sample) >= 32 and not low <= 0 <= high

    assert errors(lambda rng, n: rng.standard_t(5, n), misses) <= allowed(0.05)


def test_the_graded_test_is_a_fair_bet():
    """Over all draws of the secrets, its evidence averages at most 1, however skewed the scores."""
    scores = list(np.random.default_rng(0).exponential(size=(4, 4)) ** 3)
    p = np.array([anytime.redraw_p(scores, draw) for draw in np.ndindex(4, 4, 4, 4)])
    assert p.min() < 0.05 and all((p <= level).mean() <= level for level in (0.01, 0.05, 0.2, 0.5))


def stopped(rows):
    """The summary at the look where a sequential run ends."""
    for look in stopping.looks(200, 32):
        summary = summarise([row for row in rows if int(row.item[5:]) < look], sequential=True)
        if stopping.is_decided(summary, Settings(sequential=True), has_least=look >= 32):
            break
    return summary


@pytest.mark.slow
def test_whole_sequential_audits_err_rarely_and_stop_early():
    quiet = [stopped(audit_rows(seed, 200)) for seed in range(12)]
    assert sum(one.verdict == "leak" for one in quiet) <= 1 and sum(one.verdict == "bounded" for one in quiet) >= 3
    loud = stopped(audit_rows(0, 200, hits=200))
    assert (loud.verdict, loud.items) == ("leak", 8)
