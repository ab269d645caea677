"""How each task interprets a model's outputs: decoding, metrics and CSV columns.

`Evaluation` and `Predictions` delegate to these classes. To add a task, write a class with the members of
`RegressionOutputs`, add it to `TaskOutputs` and return it from `interpret_outputs`.
"""

import math
from functools import cached_property, partial
from statistics import NormalDist
from typing import Any

import numpy as np

from jaxdigits.data import Classes
from jaxdigits.errors import UserError
from jaxdigits.evaluation.classification import compute_balanced_accuracy, compute_macro_f1
from jaxdigits.utils.formatting import format_number, format_percent

BLANK_LABEL = "blank"
NO_CLASSES_MESSAGE = "A regression has no classes. Use mae, rmse, mse or median_absolute_error instead."


class ClassificationOutputs:
    """(N, K) class probabilities. A blank page of handwriting has a row of NaN."""

    primary_metric = "accuracy"

    def __init__(self, probabilities: np.ndarray, classes: Classes) -> None:
        check_shapes((len(probabilities), len(classes)), f"{len(classes)} class probabilities", outputs=probabilities)
        self.probabilities, self.classes = probabilities, classes
        self.description = f"{len(classes):,} classes"
        self.blank = np.isnan(probabilities[:, 0])

    @cached_property
    def predicted(self) -> np.ndarray:
        return np.where(self.blank, -1, self.probabilities.argmax(axis=1))

    @property
    def labels(self) -> np.ndarray:
        labels = np.array(self.classes)[self.predicted]
        return np.where(self.blank, BLANK_LABEL, labels.astype(object)) if self.blank.any() else labels

    def make_columns(self) -> dict[str, np.ndarray]:
        return {"label": self.labels, "confidence": self.probabilities.max(axis=1)}

    def convert_targets(self, targets: np.ndarray) -> np.ndarray:
        if (invalid := targets[(targets < 0) | (targets >= len(self.classes))]).size:
            raise UserError(f"targets must be class indices from 0 to {len(self.classes) - 1}, got {invalid[0]}.")
        return targets.astype(np.int64, copy=False)

    def compute_error_severity(self, targets: np.ndarray) -> np.ndarray:
        return self.probabilities.max(axis=1)

    def compute_metrics(self, targets: np.ndarray) -> dict[str, Any]:
        accuracy = float(np.mean(self.predicted == targets))
        return {
            "accuracy": accuracy,
            "interval": _compute_wilson_interval(accuracy, len(targets)),
            "macro_f1": compute_macro_f1(targets, self.predicted),
            "balanced_accuracy": compute_balanced_accuracy(targets, self.predicted),
        }

    def format_metrics(self, metrics: dict[str, Any]) -> dict[str, str]:
        interval = " to ".join(map(format_percent, metrics["interval"]))
        auc = {} if metrics.get("auc") is None else {"AUC": format_number(metrics["auc"])}
        return {"accuracy": format_percent(metrics["accuracy"]), "95% interval": interval, **auc}

    def compute_class_metrics(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        count_classes = partial(np.bincount, minlength=len(self.classes))
        correct_counts, support = count_classes(targets[self.predicted == targets]), count_classes(targets)
        with np.errstate(invalid="ignore"):
            precision, recall = correct_counts / count_classes(self.predicted[~self.blank]), correct_counts / support
        return {"precision": precision, "recall": recall, "support": support}


class RegressionOutputs:
    """(N,) predicted values, in the targets' units."""

    primary_metric = "mae"
    description = "regression"

    def __init__(self, values: np.ndarray) -> None:
        check_shapes((len(values),), "one value", outputs=values)
        self.predicted = self.labels = values
        self.blank = np.zeros(len(values), bool)

    @property
    def probabilities(self) -> np.ndarray:
        raise UserError("A regression has no probabilities or confidence. Its predicted values are in `labels`.")

    def make_columns(self) -> dict[str, np.ndarray]:
        """Return the CSV columns that follow `id`."""
        return {"prediction": self.predicted}

    def convert_targets(self, targets: np.ndarray) -> np.ndarray:
        """Validate `targets` and cast them to the dtype that the other methods expect."""
        return targets.astype(np.float64, copy=False)

    def compute_error_severity(self, targets: np.ndarray) -> np.ndarray:
        """Return the (N,) keys by which wrong predictions are ranked, the largest first."""
        return np.abs(self.predicted - targets)

    def compute_metrics(self, targets: np.ndarray) -> dict[str, Any]:
        """Return the metrics by their JSON keys."""
        errors = np.abs(self.predicted - targets)
        mae, mse, median = float(errors.mean()), float(np.square(errors).mean()), float(np.median(errors))
        return {"mae": mae, "mse": mse, "rmse": math.sqrt(mse), "median_absolute_error": median}

    def format_metrics(self, metrics: dict[str, Any]) -> dict[str, str]:
        """Format the result of `compute_metrics` by display name, with the primary metric first."""
        names = {"mae": "MAE", "rmse": "RMSE", "mse": "MSE", "median_absolute_error": "median absolute error"}
        return {name: format_number(metrics[key]) for key, name in names.items()}

    def compute_class_metrics(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        """Return the (K,) precision, recall and support, if the task has classes."""
        raise UserError(NO_CLASSES_MESSAGE)


type TaskOutputs = ClassificationOutputs | RegressionOutputs


def interpret_outputs(outputs: np.ndarray, classes: Classes | None) -> TaskOutputs:
    """Wrap `outputs` in the class of their task, which validates their shape."""
    return RegressionOutputs(outputs) if classes is None else ClassificationOutputs(outputs, classes)


def check_shapes(expected: tuple[int, ...], content: str, **arrays: np.ndarray | None) -> None:
    """Raise a `UserError` if an array's shape is not `expected`, since NumPy would broadcast it silently."""
    for name, array in arrays.items():
        if array is not None and np.shape(array) != expected:
            raise UserError(f"{name} has shape {np.shape(array)}, expected {expected}: {content} per example.")


def _compute_wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval. Importing scipy.stats for it would slow the start of every command."""
    weight = NormalDist().inv_cdf(0.975) ** 2 / count
    center = proportion + weight / 2
    margin = math.sqrt(weight * (proportion * (1 - proportion) + weight / 4))
    return max(0.0, (center - margin) / (1 + weight)), min(1.0, (center + margin) / (1 + weight))
