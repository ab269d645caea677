import numpy as np
from sklearn import metrics
from sklearn.preprocessing import StandardScaler

from jaxdigits.data import hash_examples


def test_folds_are_stratified_and_balanced(fold_study, dataset):
    counts = metrics.cluster.contingency_matrix(fold_study.folds, dataset.splits["train"].y)
    assert np.ptp(counts, axis=0).max() <= 1 and np.ptp(counts.sum(1)) <= 1


def test_held_out_fold_is_excluded_from_training_validation_and_normalization(fold_study, dataset):
    x = dataset.splits["train"].x
    for trial, run in zip(fold_study.chosen, fold_study.runs, strict=True):
        is_trained, is_held_out = np.isin(hash_examples(x), run.training_hashes), fold_study.folds == trial.fold
        assert not (is_trained & is_held_out).any()
        assert run.data["splits"]["validation"]["examples"] == (~is_trained & ~is_held_out).sum() > 0
        scaler = StandardScaler().fit(x[is_trained])
        np.testing.assert_allclose(run.weights.scaling.inputs, (scaler.mean_, scaler.scale_), rtol=1e-5)
