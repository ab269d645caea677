import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from jaxdigits import plots
from jaxdigits.errors import UserError
from tests.support.evaluations import build_evaluation

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def evaluate_labels(predicted, targets, classes):
    return build_evaluation(np.eye(len(classes))[predicted], targets, classes)


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def test_class_counts_aligns_bars_when_split_lacks_class():
    [axes] = plots.class_counts({"train": {"a": 5, "b": 6, "c": 7}, "test": {"c": 2, "a": 1}}).axes
    assert get_texts(axes.get_xticklabels()) == ["a", "b", "c"]
    assert [list(bars.datavalues) for bars in axes.containers] == [[5, 6, 7], [1, 0, 2]]


def test_class_counts_truncates_to_largest_and_smallest():
    figure = plots.class_counts({"train": {f"class {count}": count for count in range(1, 501)}})
    figure.draw_without_rendering()
    assert list(figure.axes[0].containers[0].datavalues) == [*range(500, 487, -1), *range(13, 0, -1)]


def test_curves_plots_each_column_and_best_epoch():
    history = pd.DataFrame(
        {
            "epoch": [1, 2, 3],
            "loss": [3, 2, 1],
            "validation_loss": [4, None, 5],
            "accuracy": [0.1, 0.2, 0.3],
            "validation_accuracy": [0.2, 0.3, 0.1],
            "learning_rate": [0.1, 0.01, 0.001],
        }
    )
    loss, accuracy, learning_rate = plots.curves(history, best_epoch=2).axes
    assert loss.lines[1].get_xydata().tolist() == [[1, 4], [3, 5]]
    assert [list(line.get_ydata()) for line in accuracy.lines[:2]] == [[0.1, 0.2, 0.3], [0.2, 0.3, 0.1]]
    assert list(learning_rate.lines[0].get_ydata()) == [0.1, 0.01, 0.001]
    assert list(loss.lines[2].get_xdata()) == [2, 2]


def test_curves_uses_log_scale_for_wide_loss_range():
    figure = plots.curves(pd.DataFrame({"epoch": [1, 2], "loss": [100, 0.1], "mae": [2, 1], "learning_rate": 0.1}))
    figure.draw_without_rendering()
    assert [(axes.get_ylabel(), axes.get_yscale(), len(axes.lines)) for axes in figure.axes] == [
        ("Loss", "log", 1),
        ("MAE", "linear", 1),
    ]


def test_confusion_matches_scikit_learn():
    predicted, targets = np.random.default_rng(0).integers(3, size=(2, 50))
    [axes] = plots.confusion(evaluate_labels(predicted, targets, ("a", "b", "c"))).axes
    actual = np.zeros((3, 3))
    for text in axes.texts:
        column, row = text.get_position()
        actual[row, column] = int(text.get_text())
    np.testing.assert_array_equal(actual, confusion_matrix(targets, predicted))
    assert axes.yaxis_inverted()


def test_confusion_truncates_to_most_confused_classes():
    [axes] = plots.confusion(evaluate_labels([900, 900, 500], [700, 700, 500], tuple(range(1000)))).axes
    assert get_texts(axes.get_yticklabels())[-2:] == ["700", "900"]
    assert get_texts(axes.texts) == ["2"]
    assert "of 1,000 classes" in axes.get_title("left")


def test_metric_plots_reject_empty_or_inapplicable_input():
    with pytest.raises(UserError, match="no classes"):
        plots.class_counts({"test": {}})
    with pytest.raises(UserError, match="history is empty"):
        plots.curves(pd.DataFrame())
    with pytest.raises(UserError, match="regression has no classes"):
        plots.confusion(build_evaluation([1], [1], None))
