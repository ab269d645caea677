import numpy as np
import pytest
from scipy import stats

from jaxdigits.studies.statistics import (
    estimate_fold_difference,
    estimate_fold_mean,
    estimate_seed_difference,
    estimate_seed_mean,
)
from tests.support.simulated_studies import SCENARIOS, compute_rejection_rates

pytestmark = pytest.mark.filterwarnings("ignore:Precision loss")  # SciPy's, when simulated scores tie

SCORES = np.array([0.3, -0.1, 0.4, 0.25, 0.05])


def test_seed_mean_matches_one_sample_t_test():
    estimate, reference = estimate_seed_mean(SCORES), stats.ttest_1samp(SCORES, 0)
    assert estimate.compute_interval(0.1) == pytest.approx(tuple(reference.confidence_interval(0.9)))
    assert estimate.compute_p_value() == pytest.approx(reference.pvalue)


def test_fold_mean_applies_nadeau_bengio_correction():
    expected = stats.t.interval(0.95, 4, SCORES.mean(), 1.5 * stats.sem(SCORES))  # sqrt(1 + 5 / 4)
    assert estimate_fold_mean(SCORES).compute_interval() == pytest.approx(expected)


def test_seed_difference_without_seed_variance_matches_paired_t_test():
    a, b = np.random.default_rng(0).normal([[0.2], [0]], 1, (2, 50))
    estimate = estimate_seed_difference(np.tile(a, (3, 1)), np.tile(b, (4, 1)))
    assert estimate.compute_p_value() == pytest.approx(stats.ttest_rel(a, b).pvalue)


def test_seed_difference_subtracts_anova_residual_from_sampling_variance():
    rng = np.random.default_rng(0)
    a = rng.normal(size=(3, 1)) + 3 * rng.normal(size=20) + rng.normal(size=(3, 20))
    design = np.hstack([np.eye(3).repeat(20, axis=0), np.tile(np.eye(20), (3, 1))])
    residuals = a.ravel() - design @ np.linalg.lstsq(design, a.ravel())[0]
    expected = (a.mean(0).var(ddof=1) - residuals @ residuals / (2 * 19) / 3) / 20
    assert estimate_seed_difference(a, np.zeros((2, 20))).components[-1] == pytest.approx((expected, 19))


def test_p_value_is_defined_for_zero_variance():
    assert estimate_seed_difference(np.ones((2, 9)), np.ones((2, 9))).compute_p_value() == 1
    assert estimate_seed_difference(np.ones((2, 9)), np.zeros((2, 9))).compute_p_value() < 1e-9


def test_fold_difference_has_at_least_sampling_variance():
    one_correct_in_each_fold = (np.arange(30) < 3).astype(float)
    assert estimate_fold_difference(one_correct_in_each_fold, np.zeros(30), np.arange(30) % 3).compute_p_value() > 0.1


@pytest.mark.parametrize("name", SCENARIOS)
def test_type_i_error_rate_is_at_most_alpha(name):
    simulate, parameters = SCENARIOS[name]
    rejection_rate, _ = compute_rejection_rates(simulate, 500, **parameters)
    assert rejection_rate * 500 <= stats.binom.ppf(0.99, 500, 0.05)


@pytest.mark.parametrize("name", ["10 seeds, high example variance", "10 folds"])
def test_power_is_high_for_large_difference(name):
    simulate, parameters = SCENARIOS[name]
    assert compute_rejection_rates(simulate, 100, gap=0.7, **parameters)[0] > 0.8
