import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from jaxdigits.errors import UserError
from tests.support.evaluations import build_evaluation

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")

QUICK = settings(max_examples=30, derandomize=True, deadline=None, database=None)


@st.composite
def generate_evaluations(draw):
    """Few examples and few distinct probabilities, so that classes are absent and probabilities tie."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    example_count, class_count = draw(st.integers(1, 20)), draw(st.integers(3, 7))
    counts = rng.integers(1, 4, (example_count, class_count))
    outputs = counts / counts.sum(1, keepdims=True)
    outputs[rng.random(example_count) < draw(st.sampled_from([0, 0.3]))] = np.nan
    return build_evaluation(outputs, rng.integers(class_count, size=example_count), tuple(range(class_count)))


@QUICK
@given(generate_evaluations())
def test_macro_f1_and_balanced_accuracy_match_scikit_learn(result):
    labels = np.setdiff1d([result.targets, result.predicted], [-1])  # a blank page is an error, but not a class
    expected = {
        "macro_f1": metrics.f1_score(result.targets, result.predicted, labels=labels, average="macro"),
        "balanced_accuracy": metrics.balanced_accuracy_score(result.targets, result.predicted),
    }
    assert {name: getattr(result, name) for name in expected} == pytest.approx(expected)
    assert {name: result.to_dict()[name] for name in expected} == pytest.approx(expected)


@QUICK
@given(generate_evaluations())
def test_auc_averages_scikit_learn_over_classes_with_examples(result):
    indices = np.unique(result.targets)
    if result.blank or len(indices) == 1:
        assert result.auc is None
    else:
        expected = metrics.roc_auc_score(result.targets[:, None] == indices, result.outputs[:, indices])
        assert result.auc == result.to_dict()["auc"] == pytest.approx(expected)


def test_auc_matches_scikit_learn_one_vs_rest():
    rng = np.random.default_rng(0)
    outputs, targets = rng.dirichlet(np.ones(4), 50), rng.choice(4, 50, p=[0.5, 0.2, 0.2, 0.1])
    expected = metrics.roc_auc_score(targets, outputs, multi_class="ovr")
    assert build_evaluation(outputs, targets, tuple("abcd")).auc == pytest.approx(expected)


@QUICK
@given(generate_evaluations(), st.integers(1, 7))
def test_top_k_accuracy_matches_scikit_learn(result, k):
    labels, has_ink = np.array(result.classes), result.predicted >= 0
    # In scikit-learn the higher index wins a tie, so the classes are reversed.
    targets, outputs = labels[::-1][result.targets], np.nan_to_num(result.outputs[:, ::-1])
    count = has_ink.any() and metrics.top_k_accuracy_score(
        targets, outputs, k=k, labels=labels, sample_weight=has_ink.astype(int), normalize=False
    )
    assert result.top_k_accuracy(k) == pytest.approx(count / result.examples)
    assert result.top_k_accuracy(1) == result.accuracy


@pytest.mark.parametrize("k", [0, 1.5])
def test_top_k_accuracy_rejects_invalid_k(k):
    with pytest.raises(UserError, match=f"got k={k}"):
        build_evaluation(np.eye(2), [0, 1], (0, 1)).top_k_accuracy(k)


def test_classification_metrics_are_none_in_regression():
    result = build_evaluation([1.0], [2.0], None)
    assert result.macro_f1 is result.balanced_accuracy is result.top_k_accuracy(1) is None
