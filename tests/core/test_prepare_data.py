import numpy as np
import pandas as pd
import pytest

import jaxdigits as jd
from jaxdigits.core.data_spec import get_labels
from jaxdigits.core.prepare_data import prepare_splits

FEATURES = np.random.default_rng(0).normal(size=(50, 2)).astype("f4")
SORTED_LABELS = np.arange(50) // 10
RECIPE = jd.Recipe(validation=0.2, test=0.2)


def compute_split_indices(**settings):
    _, _, *splits = prepare_splits(RECIPE.replace(settings), jd.Dataset(FEATURES, SORTED_LABELS))
    return [split.indices.tolist() for split in splits]


def test_splits_partition_examples():
    assert sorted(np.concatenate(compute_split_indices())) == list(range(50))


def test_splits_are_stratified():
    class_counts = [np.bincount(SORTED_LABELS[indices]).tolist() for indices in compute_split_indices()]
    assert class_counts == [[6] * 5, [2] * 5, [2] * 5]


def test_splits_depend_only_on_split_seed():
    assert compute_split_indices() == compute_split_indices(seed=1) != compute_split_indices(split_seed=1)


def test_scaling_is_fitted_on_training_examples():
    targets = 3 * FEATURES[:, 0]
    prepared = prepare_splits(RECIPE.replace(task="regression"), jd.Dataset(FEATURES, targets))
    x, y = FEATURES[prepared.train.indices], targets[prepared.train.indices]
    np.testing.assert_allclose(prepared.scaling.inputs, [x.mean(0), x.std(0)], atol=1e-6)
    np.testing.assert_allclose(prepared.scaling.targets, [y.mean(), y.std()], atol=1e-6)


def test_provided_split_uses_training_class_indices():
    data = jd.Dataset(FEATURES[:6], list("abcabc"), validation=(FEATURES[6:8], ["c", "a"]))
    spec, _, train, validation, _ = prepare_splits(jd.Recipe(), data)
    assert (spec.classes, len(train.indices), validation.y.tolist()) == (("a", "b", "c"), 6, [2, 0])


@pytest.mark.parametrize("provided", [{}, {"validation": (FEATURES[:5] + 9, SORTED_LABELS[::10])}])
def test_refit_setting_adds_validation_examples_only(provided):
    def list_examples(*splits):
        return sorted((*split.x[index], split.y[index]) for split in splits for index in split.indices)

    data = jd.Dataset(FEATURES, SORTED_LABELS, **provided)
    original, refitted = prepare_splits(RECIPE, data), prepare_splits(RECIPE.replace(refit=True), data)
    assert refitted.validation is None
    assert list_examples(refitted.train) == list_examples(original.train, original.validation)
    assert list_examples(refitted.test) == list_examples(original.test)


def test_feature_named_y_is_not_used_as_label(tmp_path):
    frame = pd.DataFrame({"x": FEATURES[:, 0], "y": np.arange(50) % 5, "label": SORTED_LABELS})
    frame.to_csv(tmp_path / "train.csv", index=False)
    frame[["x", "y"]].to_csv(tmp_path / "test.csv", index=False)
    prepared = prepare_splits(jd.Recipe(), jd.load_data(tmp_path))
    assert prepared.test is None
    with pytest.raises(jd.UserError, match=r"test.csv has no labels. Add the column 'label'"):
        get_labels(jd.load_data(tmp_path / "test.csv").splits["all"], prepared.spec.inputs)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({"task": "multiclass"}, np.arange(50) * 1000, "set task=regression"),
        ({"task": "regression", "scaling": "none"}, 1e4 * FEATURES[:, 0], "Set scaling=standardise"),
    ],
)
def test_prepare_splits_warns_once_about_suspicious_targets(caplog, settings, y, message):
    prepare_splits(RECIPE.replace(settings), jd.Dataset(FEATURES, y))
    assert caplog.text.count(message) == 1


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, None, r"no labels.*Dataset\(x, y\)"),
        ({}, np.ones(50), "two classes or more"),
        ({}, FEATURES[:, 0], "regression"),
        ({"task": "binary"}, SORTED_LABELS, "has 5. Set task=multiclass"),
        ({"task": "regression"}, ["a"] * 50, "one number a row"),
        ({"task": "regression"}, FEATURES, "one number a row"),
        ({"augment.shift": 0.1}, SORTED_LABELS, "needs images"),
        ({"validation": 0.8}, SORTED_LABELS, "must be less than 1, got validation=0.8 and test=0.2"),
    ],
)
def test_prepare_splits_rejects_data_incompatible_with_recipe(settings, y, message):
    with pytest.raises(jd.UserError, match=message):
        prepare_splits(RECIPE.replace(settings), jd.Dataset(FEATURES, y))
