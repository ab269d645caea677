import time

import numpy as np
import pytest
from scipy import stats

import jaxdigits as jd

LEARNING_RATE = "optimizer.learning_rate"


def test_repeat_matches_single_device_fits(seed_study, recipe, dataset):
    runs = [jd.fit(recipe, dataset, seed=seed, devices=1, progress=False) for seed in range(3)]
    assert [run.weights_sha256 for run in seed_study.runs] == [run.weights_sha256 for run in runs]
    assert list(seed_study.table["test_accuracy"]) == [run.test.accuracy for run in runs]


@pytest.fixture(scope="module")
def diverging_sweep(recipe, dataset, options):
    """The second candidate diverges. The test labels are permuted, so the worst model scores best on them."""
    train, test = dataset.splits["train"], dataset.splits["test"]
    mislabeled = jd.Dataset(train.x, train.y, test=(test.x, (test.y + 1) % 3))
    return jd.sweep(recipe, mislabeled, {LEARNING_RATE: [1e-6, 3e38, 0.2]}, seeds=2, **options)


def test_sweep_ignores_test_data_when_ranking(diverging_sweep):
    assert (
        diverging_sweep.best_settings == {LEARNING_RATE: 0.2} and diverging_sweep.recipe.optimizer.learning_rate == 0.2
    )
    assert diverging_sweep.mean < 1 / 3


def test_sweep_evaluates_only_best_candidate_on_test_data(diverging_sweep):
    assert list(diverging_sweep.table["test_accuracy"].notna()) == [False] * 4 + [True] * 2


def test_sweep_records_diverged_members(diverging_sweep):
    assert list(diverging_sweep.table["error"].notna()) == [False, False, True, True, False, False]
    assert "diverged" in repr(diverging_sweep).splitlines()[-1]
    assert len(diverging_sweep.plot().axes[0].get_yticks()) == 2


def test_sweep_warns_of_diverged_members(recipe, dataset, options, caplog):
    jd.sweep(recipe, dataset, {LEARNING_RATE: [0.2, 3e38]}, **options)
    assert "diverged, and are excluded: candidate-1-seed-0." in caplog.text


def test_repeat_raises_if_all_members_diverge(recipe, dataset, options):
    with pytest.raises(jd.UserError, match="No member finished"):
        jd.repeat(recipe.replace({LEARNING_RATE: 3e38}), dataset, 2, **options)


def test_cross_validate_stores_numpy_fold_count(recipe, dataset, options, tmp_path):
    jd.cross_validate(recipe, dataset, np.int64(3), out=tmp_path, **options)
    assert list(jd.load(tmp_path).runs_by_fold) == [0, 1, 2]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("repeat", {"seeds": 0}, "count of 1 or more"),
        ("repeat", {"seeds": [1, 1]}, "distinct seeds"),
        ("repeat", {"devices": 999}, "Cannot use"),
        ("repeat", {"resume": True}, "--out"),
        ("cross_validate", {"folds": 1}, "from 2 to 103"),
        ("cross_validate", {"folds": 2.5}, "folds=2.5"),
        ("sweep", {"space": {}}, "needs settings"),
        ("sweep", {"space": {LEARNING_RATE: 0.1}}, "list of values"),
        ("sweep", {"space": {LEARNING_RATE: stats.uniform()}}, "trials"),
        ("sweep", {"space": {"learning_rate": [0.1]}}, LEARNING_RATE),
        ("sweep", {"space": {"split_seed": [0, 1]}}, "comparable"),
        ("sweep", {"space": {LEARNING_RATE: [0.1]}, "validation": 0}, "there are none"),
    ],
)
def test_study_rejects_invalid_arguments(recipe, dataset, function, arguments, message):
    with pytest.raises(jd.UserError, match=message):
        getattr(jd, function)(recipe, dataset, **arguments)


def test_study_calls_callbacks_serially_and_stops_single_member(recipe, dataset, options):
    events = []

    def record_epoch(run):
        events.append((run.recipe.seed, len(run.history)))
        time.sleep(0.02)  # lets another member's callback start, if it can
        events.append(None)

    study = jd.repeat(recipe, dataset, 2, callback=[lambda run: run.recipe.seed == 0, record_epoch], **options)
    assert [len(run.history) for run in study.runs] == [1, 3]
    assert sorted(events[::2]) == [(0, 1), (1, 1), (1, 2), (1, 3)]
