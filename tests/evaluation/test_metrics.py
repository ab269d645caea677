import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics

from jaxdigits.errors import UserError
from tests.support.evaluations import build_evaluation

QUICK = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@QUICK
@given(example_count=st.integers(2, 60), class_count=st.integers(2, 7), seed=st.integers(0, 99))
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_classification_metrics_match_scikit_learn_and_scipy(example_count, class_count, seed):
    rng = np.random.default_rng(seed)
    outputs, losses = rng.dirichlet(np.ones(class_count), example_count), rng.random(example_count)
    targets = rng.integers(class_count, size=example_count)
    result = build_evaluation(outputs, targets, tuple(range(class_count)), losses=losses)

    predicted, labels = outputs.argmax(axis=1), np.arange(class_count)
    precision, recall, _, support = metrics.precision_recall_fscore_support(
        targets, predicted, labels=labels, average=None, zero_division=np.nan
    )
    correct_count = int(metrics.accuracy_score(targets, predicted, normalize=False))
    assert (result.examples, result.accuracy, result.loss) == pytest.approx(
        (example_count, correct_count / example_count, losses.mean())
    )
    assert result.interval == pytest.approx(
        tuple(binomtest(correct_count, example_count).proportion_ci(method="wilson"))
    )
    np.testing.assert_allclose(result.per_class, np.column_stack([precision, recall, support]))
    np.testing.assert_array_equal(result.confusion, metrics.confusion_matrix(targets, predicted, labels=labels))


@QUICK
@given(st.lists(st.tuples(st.sampled_from([0, 0.2, 0.5, 0.9, 1]), st.integers(0, 1)), min_size=1, max_size=30))
def test_auc_matches_scikit_learn_with_ties(examples):
    positive, targets = map(np.array, zip(*examples, strict=True))
    auc = build_evaluation(np.column_stack([1 - positive, positive]), targets, ("no", "yes")).auc
    assert auc == (pytest.approx(metrics.roc_auc_score(targets, positive)) if len(set(targets)) == 2 else None)


@QUICK
@given(st.lists(st.tuples(st.floats(-1e6, 1e6), st.floats(-1e6, 1e6)), min_size=1, max_size=30))
def test_regression_metrics_match_scikit_learn(examples):
    outputs, targets = map(np.array, zip(*examples, strict=True))
    result = build_evaluation(outputs, targets, None)
    assert result.mae == pytest.approx(metrics.mean_absolute_error(targets, outputs))
    assert result.mse == pytest.approx(metrics.mean_squared_error(targets, outputs))
    assert result.rmse == pytest.approx(metrics.root_mean_squared_error(targets, outputs))
    assert result.median_absolute_error == pytest.approx(metrics.median_absolute_error(targets, outputs))
    assert result.accuracy is result.interval is result.auc is None


def test_confusion_does_not_overflow_with_uint8_targets():
    result = build_evaluation(np.eye(200)[[199]], np.array([198], np.uint8), tuple(range(200)))
    assert result.confusion[198, 199] == 1


def test_unseen_excludes_training_examples():
    outputs, targets = np.eye(2)[[0, 0, 1, 1]], [0, 0, 1, 0]
    overlapping = build_evaluation(outputs, targets, (0, 1), seen=[True, True, False, False])
    assert (overlapping.accuracy, overlapping.seen_in_training, overlapping.accuracy_unseen) == (0.75, 2, 0.5)
    assert "Seen in training: 2 rows. On the others, accuracy is 50.00%" in str(overlapping)
    assert "\n" not in str(overlapping)
    assert build_evaluation(outputs, targets, (0, 1), seen=[True] * 4).accuracy_unseen is None
    assert build_evaluation(outputs, targets, (0, 1)).accuracy_unseen == 0.75
    assert build_evaluation(outputs, targets, (0, 1)).warning is None
    assert build_evaluation([1.0, 5.0], [1.0, 2.0], None, seen=[True, False]).mae_unseen == 3


def test_mistakes_sorts_by_severity():
    result = build_evaluation([[0.6, 0.4], [0.99, 0.01], [0.1, 0.9], [0.8, 0.2]], [1, 0, 0, 1], (0, 1))
    assert result.mistakes(10).tolist() == [2, 3, 0]
    assert result.mistakes(1).tolist() == [2]
    assert build_evaluation([1.0, -9.0, 3.0], [1.0, 0.0, 0.0], None).mistakes(10).tolist() == [1, 2]


def test_to_dict_is_strict_json_with_task_specific_keys():
    classification = build_evaluation([[0.9, 0.1]], [0], ("a", "b"), losses=[np.inf]).to_dict()
    regression = build_evaluation([np.nan], [1.0], None).to_dict()
    for values in (classification, regression):
        assert json.loads(json.dumps(values, allow_nan=False)) == values
        assert {"split", "examples", "loss", "seen_in_training"} < values.keys()
    assert classification["per_class"][1] == {"class": "b", "precision": None, "recall": None, "support": 0}
    assert "mae" not in classification
    assert "accuracy" not in regression


def test_to_dict_and_html_do_not_allocate_confusion_matrix():
    class_count = 5000
    outputs = np.eye(20, class_count, dtype=np.float32)
    tracemalloc.start()
    result = build_evaluation(outputs, np.arange(20), tuple(range(class_count)))
    result.to_dict()
    html = result._repr_html_()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < class_count * class_count
    assert "lowest recall, of 5,000" in html


def test_repr_html_escapes_class_names():
    html = build_evaluation(np.eye(2), [0, 1], ("<img src=x>", "b"))._repr_html_()
    assert "&lt;img src=x&gt;" in html
    assert "<img" not in html


@pytest.mark.parametrize(
    ("outputs", "targets", "classes", "message"),
    [
        (np.eye(4), [0, 1, 2, 4], (0, 1, 2, 3), "from 0 to 3, got 4"),
        (np.eye(2), [0, -1], (0, 1), "got -1"),
        (np.eye(2), [0, 1], (0, 1, 2), "3 class probabilities"),
        (np.zeros((3, 1)), np.zeros(3), None, r"outputs has shape \(3, 1\)"),
        (np.zeros(3), np.zeros((3, 1)), None, r"targets has shape \(3, 1\)"),
        (np.zeros(0), np.zeros(0), None, "'test': it has no labeled examples"),
    ],
)
def test_make_evaluation_rejects_invalid_arrays(outputs, targets, classes, message):
    with pytest.raises(UserError, match=message):
        build_evaluation(outputs, targets, classes)


def test_evaluation_does_not_import_heavy_modules():
    script = """
import io, sys, numpy as np
from jaxdigits.models import summary_table
from jaxdigits.evaluation import predictions
from jaxdigits.evaluation.metrics import make_evaluation
result = make_evaluation(outputs=np.eye(2), targets=[0, 1], losses=[0, 0], classes=(0, 1), split="test", seen=[0, 1])
str(result), result.to_dict(), predictions.Predictions(np.eye(2), (0, 1), None).to_csv(io.StringIO())
print(sorted({"matplotlib", "pandas", "scipy", "jinja2"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("name", ["support", "precision", "recall", "per_class", "confusion"])
def test_per_class_attributes_raise_in_regression(name):
    with pytest.raises(UserError, match="regression has no classes"):
        getattr(build_evaluation([1.0], [2.0], None), name)


def test_regression_metrics_are_none_in_classification():
    result = build_evaluation(np.eye(2), [0, 1], (0, 1))
    assert result.mae is result.mae_unseen is result.mse is result.rmse is result.median_absolute_error is None


def test_to_dict_preserves_class_name_that_is_not_valid_utf8():
    assert build_evaluation(np.eye(2), [0, 1], ("\udcff", "b")).to_dict()["per_class"][0]["class"] == "\udcff"
