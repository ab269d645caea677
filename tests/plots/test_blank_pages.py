"""Plots of an evaluation with a blank page of handwriting, which has no predicted class."""

import numpy as np
from matplotlib.text import Text

from jaxdigits import plots
from tests.support.evaluations import build_evaluation

EVALUATION = build_evaluation([[0.9, 0.1], [np.nan, np.nan], [0.2, 0.8]], [0, 0, 1], ("a", "b"))


def test_confusion_counts_blank_page_as_error_outside_the_matrix():
    figure = plots.confusion(EVALUATION)
    assert figure.get_label() == "Confusion matrix: 1 error in 3 examples, 1 blank"
    cells = {text.get_position(): text.get_text() for text in figure.axes[0].texts if text.get_text().isdigit()}
    assert cells == {(0, 0): "1", (1, 1): "1"}


def test_mistakes_labels_blank_page():
    figure = plots.mistakes(np.zeros((3, 4, 4, 1), np.uint8), EVALUATION)
    assert "is a\nblank page" in [text.get_text() for text in figure.findobj(Text)]
