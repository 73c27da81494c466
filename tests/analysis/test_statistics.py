import itertools

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

from vestige.stats import exact as statistics
from vestige.stats import planning


def test_known_answers():
    assert statistics.upper_bound(0, 100) == pytest.approx(0.029513, abs=1e-6)
    assert statistics.upper_bound(0, 90) == pytest.approx(0.032738, abs=1e-6)
    assert statistics.newcombe(0, 0, 0, 100)[1] == pytest.approx(0.026343, abs=1e-6)
    assert statistics.mcnemar(72, 0) == pytest.approx(2.1176e-22, rel=1e-4, abs=0)
    assert statistics.gap_recovered(-0.0002, -0.58653, -2.754) == pytest.approx(0.787, abs=5e-4)
    assert statistics.leaked_bits(83, 100, 8) == pytest.approx(2.596, abs=5e-4)


@pytest.mark.parametrize(("hits", "n"), [(0, 7), (3, 10), (83, 100), (32, 32)])
def test_bounds_equal_statsmodels(hits, n):
    found = statistics.lower_bound(hits, n), statistics.upper_bound(hits, n)
    assert found == pytest.approx(proportion_confint(hits, n, alpha=0.1, method="beta"))


def test_newcombe_without_correlation_equals_the_unpaired_interval():
    expected = confint_proportions_2indep(50, 100, 20, 100, method="newcomb", alpha=0.1)
    assert statistics.newcombe(10, 40, 10, 40) == pytest.approx(expected)
    assert np.ptp(statistics.newcombe(20, 30, 0, 50)) < np.ptp(expected)


@pytest.mark.parametrize("seed", range(5))
def test_tails_and_holm_equal_scipy_and_statsmodels(seed):
    rng = np.random.default_rng(seed)
    chances, ps = rng.random(30) * (rng.random(30) > 0.2), rng.random(12) ** 4
    for hits in (0, 9, 20):
        assert statistics.poisson_binomial_tail(hits, list(chances)) == pytest.approx(
            stats.poisson_binom.sf(hits - 1, chances), abs=1e-12
        )
    assert statistics.holm(list(ps)) == pytest.approx(multipletests(ps, method="holm")[1])
    assert statistics.mcnemar(9, seed) == pytest.approx(stats.binomtest(9, 9 + seed, alternative="greater").pvalue)


def test_the_redraw_test_equals_enumeration():
    scores = [np.array(row, float) for row in ([0, 128, 30], [5, 9, 100], [64, 0, 7], [1, 2, 90])]
    sums = np.array([sum(draw) for draw in itertools.product(*scores)])
    for planted in ([1, 2, 0, 2], [2, 1, 0, 2], [0, 0, 1, 1]):
        found = sum(row[at] for row, at in zip(scores, planted, strict=True))
        expected = min(1, 2 * min((sums >= found).mean(), (sums <= found).mean()))
        assert statistics.redraw_test(scores, planted) == pytest.approx(expected)


def test_bootstrap_auc_and_sign_flip_agree_with_scipy():
    rng = np.random.default_rng(0)
    values, others = rng.normal(0.2, 1, 100).round(1), rng.normal(size=100).round(1)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=rng).confidence_interval
    assert statistics.bootstrap(values) == pytest.approx(expected, abs=0.015)
    area, low, high = statistics.auc(values, others)
    assert area == pytest.approx(stats.mannwhitneyu(values, others).statistic / 100**2)
    assert 0.05 < area - low < 0.11 and 0.05 < high - area < 0.11
    flipped = stats.permutation_test([values], np.mean, permutation_type="samples", rng=rng).pvalue
    far, close = statistics.sign_flip(values)
    assert far == pytest.approx(flipped, abs=0.015) and far + close == pytest.approx(1, abs=0.01)


def test_fano_is_the_information_of_a_symmetric_channel():
    assert statistics.fano_bits(0.6, 16) == pytest.approx(4 - stats.entropy([0.6] + [0.4 / 15] * 15, base=2))
    assert (statistics.fano_bits(1, 16), statistics.fano_bits(0.05, 16)) == (4, 0)


def test_planned_sizes_deliver_their_power_and_smaller_ones_do_not():
    rng = np.random.default_rng(0)

    def bounded(n):
        return np.mean(proportion_confint(rng.binomial(n, 1 / 8, 4000), n, 0.1, "beta")[1] <= 1 / 8 + 0.1)

    def detected(n):
        return np.mean(stats.binom.sf(rng.binomial(n, 0.325, 4000) - 1, n, 1 / 8) <= 0.001)

    for share, n in (
        (bounded, planning.n_for_bound(1 / 8, 0.1, 0.8)),
        (detected, planning.n_for_power(1 / 8, 0.2, 0.8, 0.001)),
    ):
        assert share(n) > 0.78 > share(int(0.75 * n))
