"""Confidence intervals and significance tests, as functions of arrays of scores."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # loads each subpackage on first use
from numpy.typing import ArrayLike

_MIN_P_VALUE = 1e-15


class VarianceComponent(NamedTuple):
    """One independent term of an estimate's variance."""

    variance: float
    degrees_of_freedom: int


class Estimate(NamedTuple):
    """A point estimate and the components of its variance."""

    value: float
    components: tuple[VarianceComponent, ...]

    def compute_margin_of_error(self, alpha: float) -> float:
        """Use Banerjee's method, with a t quantile for each component. Unlike Welch's, it is valid for two seeds."""
        variances, degrees_of_freedom = np.transpose(self.components)
        return math.sqrt(variances @ scipy.special.stdtrit(degrees_of_freedom, alpha / 2) ** 2)

    def compute_interval(self, alpha: float = 0.05) -> tuple[float, float]:
        margin = self.compute_margin_of_error(alpha)
        return self.value - margin, self.value + margin

    def compute_p_value(self) -> float:
        """Return the `alpha` at which one end of the confidence interval is zero."""

        def compute_excess(log_alpha: float) -> float:
            return self.compute_margin_of_error(math.exp(log_alpha)) - abs(self.value)

        if compute_excess(0) >= 0:
            return 1.0
        bound = math.log(_MIN_P_VALUE)
        return _MIN_P_VALUE if compute_excess(bound) <= 0 else math.exp(scipy.optimize.brentq(compute_excess, bound, 0))


def estimate_seed_mean(scores: ArrayLike) -> Estimate:
    """Return Student's estimate of the mean of independent `scores`."""
    count = np.size(scores)
    return Estimate(float(np.mean(scores)), (VarianceComponent(np.var(scores, ddof=1) / count, count - 1),))


def estimate_fold_mean(scores: ArrayLike, min_variance: float = 0) -> Estimate:
    """Estimate the mean of k folds' `scores`, with Nadeau and Bengio's correction for their shared training data."""
    k = np.size(scores)
    variance = max(np.var(scores, ddof=1) * (1 / k + 1 / (k - 1)), min_variance)
    return Estimate(float(np.mean(scores)), (VarianceComponent(variance, k - 1),))


def estimate_seed_difference(a: np.ndarray, b: np.ndarray) -> Estimate:
    """Estimate `a - b` from (seeds, N) scores of the same examples. Both seeds and examples are random effects."""
    first, second = estimate_seed_mean(a.mean(1)), estimate_seed_mean(b.mean(1))
    differences = a.mean(0) - b.mean(0)
    # The seed-example interaction is already part of the seeds' components.
    variance = differences.var(ddof=1) - sum(_compute_interaction_variance(each) / len(each) for each in (a, b))
    sampling = VarianceComponent(max(0.0, variance) / len(differences), len(differences) - 1)
    return Estimate(first.value - second.value, (*first.components, *second.components, sampling))


def estimate_fold_difference(a: np.ndarray, b: np.ndarray, folds: np.ndarray) -> Estimate:
    """Estimate `a - b` from (N,) out-of-fold scores and the (N,) fold of each example."""
    # A few folds can agree by chance, so the examples' sampling variance is a lower bound.
    return estimate_fold_mean(np.bincount(folds, a - b) / np.bincount(folds), (a - b).var(ddof=1) / len(folds))


def _compute_interaction_variance(scores: np.ndarray) -> float:
    """Return the residual mean square of a two-way ANOVA of (seeds, N) `scores`."""
    return (scores - scores.mean(0)).var(axis=1, ddof=1).sum() / (len(scores) - 1)
