import numpy as np
import optax
import pytest

import jaxdigits as jd
from jaxdigits.tasks import Regression, infer_classes
from tests.support.reference_training import FEATURES, LABELS, RECIPE, ReferenceMlp, assert_steps_match_reference

TARGETS = 100 + 10 * FEATURES[:, 0]


def compute_normalized_errors(outputs, y):
    return outputs[:, 0] - (y - TARGETS.mean()) / TARGETS.std()


@pytest.mark.parametrize(
    ("settings", "y", "loss_fn"),
    [
        ({"task": "binary"}, LABELS % 2, lambda outputs, y: optax.sigmoid_binary_cross_entropy(outputs[:, 0], y)),
        ({"task": "regression"}, TARGETS, lambda outputs, y: compute_normalized_errors(outputs, y) ** 2),
        (
            {"task": "regression", "regression_loss": "mae"},
            TARGETS,
            lambda outputs, y: abs(compute_normalized_errors(outputs, y)),
        ),
    ],
    ids=["binary", "mse", "mae"],
)
def test_task_steps_match_reference_loss(settings, y, loss_fn):
    learner = jd.Learner(RECIPE.replace(settings, model=[jd.Dense(6, "sigmoid")]), jd.Dataset(FEATURES, y))
    assert_steps_match_reference(learner, FEATURES, y, ReferenceMlp(1), optax.sgd(0.05), loss_fn)


@pytest.mark.parametrize(("labels", "warns"), [(np.arange(50) // 10, False), (np.arange(50) * 1000, True)])
def test_infer_classes_warns_about_many_distinct_integers(caplog, labels, warns):
    infer_classes("multiclass", labels, "labels.csv")
    assert ("task=regression" in caplog.text) == warns


@pytest.mark.parametrize(
    ("scaling", "magnitude", "warns"), [("standardise", 1e4, False), ("none", 1, False), ("none", 1e4, True)]
)
def test_regression_warns_about_large_unscaled_targets(caplog, scaling, magnitude, warns):
    Regression("mse").fit_target_scaling(scaling, magnitude * FEATURES[:, 0], np.arange(len(FEATURES)))
    assert ("Set scaling=standardise" in caplog.text) == warns
