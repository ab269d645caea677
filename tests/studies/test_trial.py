"""The ranking of a sweep's candidates."""

import numpy as np
import pytest
from sklearn import metrics

import jaxdigits as jd
from jaxdigits.studies.trial import Trial, select_best_trials

LEARNING_RATE = "optimizer.learning_rate"
SPACE = {LEARNING_RATE: [0.2, 40.0]}  # the second is more accurate, but overconfident


@pytest.fixture(scope="module")
def loss_sweep(recipe, dataset, options, tmp_path_factory):
    study = jd.sweep(recipe, dataset, SPACE, out=tmp_path_factory.mktemp("sweep"), **options)
    assert get_best_value(study, "validation_loss") != get_best_value(study, "validation_accuracy", ascending=False)
    return study


def get_best_value(study, column, ascending=True):
    return study.table.sort_values([column, "validation_loss"], ascending=[ascending, True])[LEARNING_RATE].iloc[0]


def test_sweep_ranks_by_loss_when_monitoring_loss(loss_sweep):
    expected = {LEARNING_RATE: get_best_value(loss_sweep, "validation_loss")}
    assert loss_sweep.best_settings == jd.load(loss_sweep.path).best_settings == expected
    assert "Validation loss" in repr(loss_sweep)


def test_sweep_ranks_by_accuracy_when_monitoring_score(recipe, dataset, options):
    study = jd.sweep(recipe.replace(monitor="score"), dataset, SPACE, **options)
    expected = get_best_value(study, "validation_accuracy", ascending=False)
    assert study.best_settings[LEARNING_RATE] == expected != get_best_value(study, "validation_loss")


def test_sweep_ranks_by_custom_loss(recipe, dataset, options):
    def compute_true_class_logit(logits, y):  # minimizing it makes the task's loss worse
        return logits[np.arange(len(y)), y]

    study = jd.sweep(recipe.replace(loss=compute_true_class_logit), dataset, {LEARNING_RATE: [1e-4, 0.2]}, **options)
    assert study.best_settings[LEARNING_RATE] == 0.2 != get_best_value(study, "validation_loss")


def test_sweep_over_regression_losses_ranks_by_mae(recipe, dataset, options):
    x = dataset.splits["train"].x
    data, space = jd.Dataset(x, x[:, 0] + 0.5), {"regression_loss": ["mse", "mae"]}
    study = jd.sweep(recipe.replace(task="regression", epochs=1), data, space, **options)
    assert study.mean == study.table["validation_mae"].min()
    assert [member.ranked_by for member in study.members] == [None, None]


def test_sweep_ranks_by_macro_f1(recipe, dataset, options, loss_sweep, tmp_path):
    study = jd.sweep(recipe.replace(monitor="macro_f1"), dataset, SPACE, out=tmp_path, **options)
    expected = {LEARNING_RATE: get_best_value(study, "validation_macro_f1", ascending=False)}
    assert study.best_settings == jd.load(tmp_path).best_settings == expected != loss_sweep.best_settings
    expected_f1 = metrics.f1_score(study.test.targets, study.test.predicted, average="macro")
    assert study.chosen[0].scores["test_macro_f1"] == pytest.approx(expected_f1)


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_sweep_ranks_by_custom_metric_in_its_direction(recipe, dataset, options, tmp_path, higher_is_better):
    confidence = jd.Metric(lambda targets, outputs: outputs.max(1).mean(), higher_is_better=higher_is_better)
    recipe = recipe.replace(metrics={"confidence": confidence}, monitor="confidence", epochs=1)
    study = jd.sweep(recipe, dataset, SPACE, out=tmp_path, **options)
    assert study.best_settings == jd.load(tmp_path).best_settings == {LEARNING_RATE: 40.0 if higher_is_better else 0.2}


@pytest.mark.parametrize("folds", [None, 2])
def test_sweep_ranks_by_per_example_metric_on_validation_split_or_folds(recipe, dataset, options, folds):
    recipe = recipe.replace(metrics={"error": lambda logits, y: logits.argmax(-1) != y}, monitor="error")
    study = jd.sweep(recipe, dataset, {LEARNING_RATE: [1e-4, 0.2]}, folds=folds, **options)
    np.testing.assert_allclose(study.table.validation_error, 1 - study.table.validation_accuracy)
    assert (study.chosen[0].ranked_by, study.best_settings) == ("validation_error", {LEARNING_RATE: 0.2})


def test_candidate_with_undefined_monitor_ranks_last():
    scores = [{}, {"validation_error": 5.0}]
    trials = [Trial(0, candidate=index, scores=each, ranked_by="validation_error") for index, each in enumerate(scores)]
    assert select_best_trials(trials) == trials[1:]


def test_sweep_rejects_unknown_monitor_before_training(recipe, dataset, options, tmp_path):
    with pytest.raises(jd.UserError, match="Unknown monitor 'f1'"):
        jd.sweep(recipe, dataset, {"monitor": ["loss", "f1"]}, out=tmp_path, **options)
    assert not any(tmp_path.iterdir())
