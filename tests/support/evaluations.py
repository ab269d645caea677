"""Evaluations built from a few arrays."""

import numpy as np

from jaxdigits.evaluation.metrics import make_evaluation


def build_evaluation(outputs, targets, classes, **overrides):
    """Return the evaluation of a test split with unit losses and no examples from the training set."""
    defaults = {"losses": np.ones(len(outputs)), "split": "test", "seen": np.zeros(len(outputs), bool)}
    return make_evaluation(outputs=outputs, targets=targets, classes=classes, **defaults | overrides)
