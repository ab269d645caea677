"""Simulated pairs of studies, for the type I error rate and the power of `compare`."""

import numpy as np
from scipy import special, stats

from jaxdigits.studies.statistics import estimate_fold_difference, estimate_seed_difference


def simulate_seed_studies(rng, seed_counts, example_count, seed_std, example_std, gap=0.0):
    """Sample each seed's correctness on each example. Difficulty has a shared part and a part for each recipe."""
    shared_logits = rng.normal(2, 1, example_count)

    def sample_scores(seed_count, offset):
        logits = offset + shared_logits + rng.normal(0, example_std, example_count)
        logits = logits + rng.normal(0, seed_std, (seed_count, 1))
        return (rng.random(logits.shape) < special.expit(logits)).astype(float)

    a, b = sample_scores(seed_counts[0], gap), sample_scores(seed_counts[1], 0)
    return estimate_seed_difference(a, b), stats.ttest_ind, (a.mean(1), b.mean(1))


def simulate_fold_studies(rng, fold_count, example_count, gap=0.0):
    """Cross-validate two nearest-centroid classifiers, each on ten separate features."""
    y, fold = np.arange(example_count) % 2, np.arange(example_count) // 2 % fold_count
    train_mask = ((fold != np.arange(fold_count)[:, None, None]) & (y == np.arange(2)[:, None])).astype(float)

    def sample_scores(signal):
        x = rng.normal(signal * y[:, None], 1, (example_count, 10))
        centroids = train_mask @ x / train_mask.sum(-1, keepdims=True)
        return (np.square(x[:, None] - centroids[fold]).sum(-1).argmin(1) == y).astype(float)

    a, b = sample_scores(0.3 + gap), sample_scores(0.3)
    fold_means = [np.bincount(fold, scores) / np.bincount(fold) for scores in (a, b)]
    return estimate_fold_difference(a, b, fold), stats.ttest_rel, fold_means


def compute_rejection_rates(simulate, trial_count, **parameters):
    """Return the rejection rates of `compare` and of the plain t-test, at alpha=0.05."""
    rng = np.random.default_rng(0)
    estimates, t_tests, samples = zip(*(simulate(rng, **parameters) for _ in range(trial_count)), strict=True)
    p_values = t_tests[0](*map(np.array, zip(*samples, strict=True)), axis=1).pvalue
    is_rejected = [abs(estimate.value) > estimate.compute_margin_of_error(0.05) for estimate in estimates]
    return np.mean(is_rejected), np.mean(p_values < 0.05)


def _make_seed_scenario(seed_counts, **parameters):
    return simulate_seed_studies, {"seed_counts": seed_counts, "example_count": 500, **parameters}


SCENARIOS = {
    "2 seeds": _make_seed_scenario((2, 2), seed_std=0.2, example_std=0.5),
    "5 seeds, high seed variance": _make_seed_scenario((5, 5), seed_std=0.5, example_std=0),
    "3 seeds against 10": _make_seed_scenario((3, 10), seed_std=0.2, example_std=0.5),
    "10 seeds, high example variance": _make_seed_scenario((10, 10), seed_std=0, example_std=2),
    "3 folds": (simulate_fold_studies, {"fold_count": 3, "example_count": 60}),
    "5 folds": (simulate_fold_studies, {"fold_count": 5, "example_count": 200}),
    "10 folds": (simulate_fold_studies, {"fold_count": 10, "example_count": 200}),
}
