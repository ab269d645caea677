import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

import jaxdigits as jd


def test_seed_statistics_match_scipy(seed_study):
    scores = [run.test.accuracy for run in seed_study.runs]
    assert (seed_study.mean, seed_study.std) == pytest.approx((np.mean(scores), stats.tstd(scores)))
    assert seed_study.interval == pytest.approx(tuple(stats.ttest_1samp(scores, 0).confidence_interval()))


def test_fold_interval_averages_seeds_and_corrects_variance(fold_study):
    by_fold = fold_study.table.groupby("fold")["test_accuracy"].mean()
    expected = stats.t.interval(0.95, 2, by_fold.mean(), by_fold.std() * np.sqrt(1 / 3 + 1 / 2))
    assert fold_study.interval == pytest.approx(np.clip(expected, 0, 1))


def test_out_of_fold_predictions_follow_data_order(fold_study, dataset):
    x, y = dataset.splits["train"].x, dataset.splits["train"].y
    for fold, runs in fold_study.runs_by_fold.items():
        expected = np.mean([jd.predict(run, x[fold_study.folds == fold]).probabilities for run in runs], axis=0)
        np.testing.assert_allclose(fold_study.out_of_fold.probabilities[fold_study.folds == fold], expected, atol=1e-6)
    assert fold_study.validation.accuracy == metrics.accuracy_score(y, fold_study.out_of_fold.labels)
    assert fold_study.validation.seen_in_training == 0


def test_ensemble_averages_probabilities(seed_study, dataset):
    mean = np.mean([jd.predict(run, dataset).probabilities for run in seed_study.runs], axis=0)
    np.testing.assert_allclose(jd.predict(seed_study, dataset).probabilities, mean, atol=1e-6)
    for evaluation in (jd.evaluate(seed_study, dataset), seed_study.ensemble):
        assert evaluation.accuracy == metrics.accuracy_score(dataset.splits["test"].y, mean.argmax(1))
        assert evaluation.loss == pytest.approx(metrics.log_loss(dataset.splits["test"].y, mean), rel=1e-5)


def test_refit_rejects_study(seed_study, dataset):
    with pytest.raises(jd.UserError, match="expects a Run"):
        jd.refit(seed_study, dataset)


def test_regression_ensemble_averages_values_of_best_candidate(recipe, dataset):
    x = dataset.splits["train"].x
    data = jd.Dataset(x[:80], 3 * x[:80, 0], test=(x[80:], 3 * x[80:, 0]))
    space = {"optimizer.learning_rate": [1e-6, 0.1]}
    study = jd.sweep(recipe, data, space, seeds=2, task="regression", devices=1, progress=False)
    mean = np.mean([run.test.outputs for run in study.runs], axis=0)
    assert study.best_settings == {"optimizer.learning_rate": 0.1}
    assert study.ensemble.mae == pytest.approx(metrics.mean_absolute_error(3 * x[80:, 0], mean), rel=1e-4)
    scale = study.runs[0].weights.scaling.targets.scale
    assert study.ensemble.loss == pytest.approx(metrics.mean_squared_error(3 * x[80:, 0], mean) / scale**2, rel=1e-3)


def test_ensemble_marks_examples_seen_by_any_run(fold_study, dataset):
    seen = [jd.evaluate(run, dataset, split="train").seen for run in fold_study.runs]
    ensemble_seen = jd.evaluate(fold_study, dataset, split="train").seen
    np.testing.assert_array_equal(ensemble_seen, np.any(seen, axis=0))
    assert ensemble_seen.sum() > np.sum(seen, axis=1).max()


def test_report_accepts_study(fold_study, dataset, tmp_path):
    page = jd.report(fold_study, dataset, out=tmp_path / "report.html").read_text()
    assert "Mean out-of-fold accuracy" in page and "Dot plot: test accuracy" in page and "Class counts" in page
