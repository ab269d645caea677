"""`Evaluation`: the metrics of a model's outputs on labeled examples."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic_core import to_jsonable_python

from jaxdigits.data import Classes
from jaxdigits.errors import UserError
from jaxdigits.evaluation.classification import compute_auc, compute_top_k_accuracy
from jaxdigits.evaluation.task_outputs import NO_CLASSES_MESSAGE, TaskOutputs, check_shapes, interpret_outputs
from jaxdigits.utils.formatting import TextTable, format_count, format_number, format_percent

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A model's outputs on N labeled examples, and their metrics.

    Metrics are computed on first access. Those of another task are None: a classifier has no `mae`, and a
    regression no `accuracy`. In a regression, the per-class attributes raise `UserError`.

    Attributes:
        outputs: (N, K) class probabilities, or (N,) predicted values in the targets' units.
        targets: (N,) class indices, or true values.
        losses: (N,) the loss of each example.
        classes: The K class names, or None for a regression.
        split: The name of the evaluated split.
        seen: (N,) whether each example is also in the training set.
    """

    outputs: np.ndarray
    targets: np.ndarray
    losses: np.ndarray
    classes: Classes | None
    split: str
    seen: np.ndarray

    @cached_property
    def _task(self) -> TaskOutputs:
        return interpret_outputs(self.outputs, self.classes)

    @cached_property
    def _metrics(self) -> dict[str, Any]:
        return self._task.compute_metrics(self.targets)

    @property
    def examples(self) -> int:
        """The number of examples, N."""
        return len(self.targets)

    @property
    def loss(self) -> float:
        """The mean loss."""
        return float(self.losses.mean(dtype=np.float64))

    @property
    def seen_in_training(self) -> int:
        """The number of examples that are also in the training set."""
        return int(self.seen.sum())

    @property
    def blank(self) -> int:
        """The number of pages of handwriting in which no ink was detected. They count as errors."""
        return int(self._task.blank.sum())

    @property
    def predicted(self) -> np.ndarray:
        """(N,) predicted class indices, with -1 for a blank page, or predicted values in a regression."""
        return self._task.predicted

    @cached_property
    def unseen(self) -> "Evaluation | None":
        """The evaluation of the examples that are not in the training set, or None if there are none."""
        if self.seen.all():
            return None
        mask = ~self.seen if self.seen.any() else slice(None)  # a slice avoids a copy
        return replace(self, **{name: getattr(self, name)[mask] for name in ("outputs", "targets", "losses", "seen")})

    def mistakes(self, count: int = 24) -> np.ndarray:
        """Find the most confident misclassifications, or the largest errors of a regression.

        Args:
            count: The maximum number of examples to return.

        Returns:
            The indices of the examples, worst first.
        """
        indices = np.flatnonzero(self.predicted != self.targets)
        severity = self._task.compute_error_severity(self.targets)[indices]
        return indices[np.argsort(-severity, kind="stable")[:count]]

    # Classification

    @property
    def accuracy(self) -> float | None:
        """The fraction of examples that are classified correctly."""
        return self._metrics.get("accuracy")

    @property
    def accuracy_unseen(self) -> float | None:
        """The accuracy of `unseen`."""
        return self._get_unseen_metric("accuracy")

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% Wilson confidence interval of the accuracy."""
        return self._metrics.get("interval")

    @property
    def macro_f1(self) -> float | None:
        """The mean F1 score of the classes that have examples or are predicted."""
        return self._metrics.get("macro_f1")

    @property
    def balanced_accuracy(self) -> float | None:
        """The mean recall of the classes that have examples."""
        return self._metrics.get("balanced_accuracy")

    @cached_property
    def auc(self) -> float | None:
        """The mean one-vs-rest ROC AUC of the classes that have examples. None with one such class, or a blank page."""
        return compute_auc(self.targets, self.outputs) if self.classes else None

    def top_k_accuracy(self, k: int) -> float | None:
        """Compute the fraction of examples whose class is among the `k` most probable. A lower index wins a tie.

        Args:
            k: The number of classes that count as correct.

        Returns:
            The fraction, or None in a regression.

        Raises:
            UserError: If `k` is not a positive integer.
        """
        if not isinstance(k, Integral) or k < 1:
            raise UserError(f"k must be a positive integer, got k={k!r}.")
        return compute_top_k_accuracy(self.targets, self.outputs, k) if self.classes else None

    @property
    def support(self) -> np.ndarray:
        """(K,) the number of examples of each class."""
        return self._task.compute_class_metrics(self.targets)["support"]

    @property
    def precision(self) -> np.ndarray:
        """(K,) the precision of each class. NaN for a class that is never predicted."""
        return self._task.compute_class_metrics(self.targets)["precision"]

    @property
    def recall(self) -> np.ndarray:
        """(K,) the recall of each class. NaN for a class without examples."""
        return self._task.compute_class_metrics(self.targets)["recall"]

    @property
    def per_class(self) -> "pd.DataFrame":
        """The columns `precision`, `recall` and `support`, indexed by class name."""
        import pandas as pd

        return pd.DataFrame(self._task.compute_class_metrics(self.targets), pd.Index(self.class_names(), name="class"))

    @property
    def confusion(self) -> np.ndarray:
        """(K, K) the confusion matrix, with true classes as rows and predicted classes as columns."""
        return self.confusion_among(np.arange(len(self.class_names())))

    def confusion_among(self, indices: np.ndarray) -> np.ndarray:
        """Compute a submatrix of `confusion` without allocating the full matrix.

        Args:
            indices: (M,) distinct class indices.

        Returns:
            (M, M) counts, in the order of `indices`.

        Raises:
            UserError: If the task is a regression.
        """
        size = len(indices)
        # The other classes and blank pages (index -1) map to an extra row and column, which are dropped.
        positions = np.full(len(self.class_names()) + 1, size)
        positions[indices] = np.arange(size)
        counts = np.zeros((size + 1, size + 1), dtype=np.int64)
        np.add.at(counts, (positions[self.targets], positions[self.predicted]), 1)
        return counts[:size, :size]

    def class_names(self) -> Classes:
        """Return `classes`, for callers that support only classification.

        Raises:
            UserError: If the task is a regression.
        """
        if self.classes is None:
            raise UserError(NO_CLASSES_MESSAGE)
        return self.classes

    # Regression

    @property
    def mae(self) -> float | None:
        """The mean absolute error."""
        return self._metrics.get("mae")

    @property
    def mae_unseen(self) -> float | None:
        """The mean absolute error of `unseen`."""
        return self._get_unseen_metric("mae")

    @property
    def mse(self) -> float | None:
        """The mean squared error."""
        return self._metrics.get("mse")

    @property
    def rmse(self) -> float | None:
        """The root mean squared error."""
        return self._metrics.get("rmse")

    @property
    def median_absolute_error(self) -> float | None:
        """The median absolute error."""
        return self._metrics.get("median_absolute_error")

    # Serialization and display

    def to_dict(self) -> dict[str, Any]:
        """Convert the task's metrics to values that are valid in strict JSON.

        Returns:
            The metrics by attribute name. An undefined or non-finite value is None.
        """
        primary = self._task.primary_metric
        result = {"split": self.split, "examples": self.examples, "loss": self.loss, **self._metrics}
        result |= {"seen_in_training": self.seen_in_training, f"{primary}_unseen": self._get_unseen_metric(primary)}
        if self.blank:
            result["blank"] = self.blank
        if self.classes:
            result["auc"] = self.auc
            keys = ("class", "precision", "recall", "support")
            result["per_class"] = [dict(zip(keys, row, strict=True)) for row in self._get_class_rows()]
        return to_jsonable_python(result, inf_nan_mode="null")

    def formatted(self) -> dict[str, str]:
        """Format the task's metrics for display.

        Returns:
            The text of each metric by its display name. The first is the accuracy or the MAE.
        """
        auc = {"auc": self.auc} if len(self.classes or ()) == 2 else {}
        return self._task.format_metrics(self._metrics | auc) | {"loss": format_number(self.loss)}

    @property
    def warning(self) -> str | None:
        """A message about the examples that are also in the training set, or None if there are none."""
        if not self.seen_in_training:
            return None
        if self.unseen is None:
            return "Every row was seen in training, so this score says nothing about new data."
        name, value = next(iter(self.unseen.formatted().items()))
        return f"Seen in training: {format_count(self.seen_in_training, 'row')}. On the others, {name} is {value}."

    def class_table(self, limit: int = 30) -> TextTable:
        """Format the precision, recall and support of each class.

        Args:
            limit: The maximum number of rows. If there are more classes, those with the lowest recall are listed.

        Returns:
            A table that renders as text or HTML.

        Raises:
            UserError: If the task is a regression.
        """
        rows = [(str(name), format_percent(p), format_percent(r), f"{n:,}") for name, p, r, n in self._get_class_rows()]
        caption = ""
        if len(rows) > limit:
            caption = f"The {limit} classes with the lowest recall, of {len(rows):,}"
            rows = [rows[index] for index in np.argsort(self.recall, kind="stable")[:limit]]
        return TextTable(("Class", "Precision", "Recall", "Examples"), rows, caption)

    def _get_unseen_metric(self, name: str) -> float | None:
        return None if self.unseen is None else self.unseen._metrics.get(name)

    def _get_class_rows(self) -> list[tuple[Any, ...]]:
        """Return (name, precision, recall, support) for each class."""
        columns = self._task.compute_class_metrics(self.targets).values()
        return list(zip(self.class_names(), *(column.tolist() for column in columns), strict=True))

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name} {value}" for name, value in self.formatted().items())
        blank = f", of which {self.blank:,} blank" if self.blank else ""
        line = f"{self.split}: {metrics}, on {format_count(self.examples, 'example')}{blank}"
        return f"{line}. {self.warning}" if self.warning else line

    def _repr_html_(self) -> str:
        header = (self.split, format_count(self.examples, "example"))
        html = TextTable(header, list(self.formatted().items()), self.warning or "").__html__()
        return html + self.class_table().__html__() if self.classes else html


def make_evaluation(
    outputs: ArrayLike, targets: ArrayLike, losses: ArrayLike, *, classes: Classes | None, split: str, seen: ArrayLike
) -> Evaluation:
    """Convert and validate the fields of an `Evaluation`, and construct it."""
    outputs, targets, losses = map(np.asarray, (outputs, targets, losses))
    seen = np.asarray(seen, dtype=bool)
    task = interpret_outputs(outputs, classes)
    check_shapes((len(outputs),), "one value", targets=targets, losses=losses, seen=seen)
    if not len(outputs):
        raise UserError(f"Cannot evaluate split {split!r}: it has no labeled examples.")
    return Evaluation(outputs, task.convert_targets(targets), losses, classes, split, seen)
