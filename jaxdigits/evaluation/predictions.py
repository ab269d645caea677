"""`Predictions`: a model's outputs on unlabeled examples, and their conversion to tables."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import numpy as np

from jaxdigits.data import Classes
from jaxdigits.errors import UserError
from jaxdigits.evaluation.csv_writer import Columns, escape_formulas, write_csv
from jaxdigits.evaluation.kaggle_submission import fill_sample_submission, make_default_submission
from jaxdigits.evaluation.task_outputs import TaskOutputs, check_shapes, interpret_outputs
from jaxdigits.utils.filesystem import PathLike
from jaxdigits.utils.formatting import TextTable, format_count, format_number

if TYPE_CHECKING:
    import pandas as pd

PREVIEW_ROW_COUNT = 10


@dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """The predictions for N examples, in input order.

    Attributes:
        outputs: (N, K) class probabilities, which are NaN for a blank page, or (N,) values in a regression.
        classes: The K class names, or None for a regression.
        ids: (N,) the examples' ids, or None if they have none. An image file's id is its path.
    """

    outputs: np.ndarray
    classes: Classes | None
    ids: np.ndarray | None = None

    def __post_init__(self) -> None:
        interpret_outputs(self.outputs, self.classes)  # validates the shape
        check_shapes((len(self),), "one id", ids=self.ids)

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def _task(self) -> TaskOutputs:
        return interpret_outputs(self.outputs, self.classes)

    @property
    def blank(self) -> np.ndarray:
        """(N,) whether each example is a page of handwriting in which no ink was detected."""
        return self._task.blank

    @property
    def labels(self) -> np.ndarray:
        """(N,) class names as spelled in the training data, or "blank". In a regression, the predicted values."""
        return self._task.labels

    @property
    def probabilities(self) -> np.ndarray:
        """(N, K) probabilities in the order of `classes`. Raises `UserError` in a regression."""
        return self._task.probabilities

    @property
    def confidence(self) -> np.ndarray:
        """(N,) the probability of each predicted class. Raises `UserError` in a regression."""
        return self.probabilities.max(axis=1)

    def to_frame(self, probabilities: bool = False) -> "pd.DataFrame":
        """Convert the predictions to a DataFrame.

        Args:
            probabilities: Whether to add a column `probability_CLASS` for each class.

        Returns:
            N rows with the columns `id,label,confidence`, or `id,prediction` in a regression. If `ids` is None,
            the ids count from 1.

        Raises:
            UserError: If `probabilities` is true in a regression.
        """
        import pandas as pd

        return pd.DataFrame(self._make_columns(probabilities))

    def to_csv(self, destination: PathLike | TextIO, probabilities: bool = False) -> None:
        """Write the columns of `to_frame` as CSV.

        Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.

        Args:
            destination: A path, which is written atomically, or a text stream.
            probabilities: Whether to add a column `probability_CLASS` for each class.

        Raises:
            UserError: If `destination` cannot be written or is an existing file of another kind, or if
                `probabilities` is true in a regression.
        """
        columns = self._make_columns(probabilities)
        write_csv(destination, {name: escape_formulas(column) for name, column in columns.items()})

    def to_submission(self, path: PathLike, like: PathLike | None = None) -> None:
        """Write a Kaggle submission: `id,label`, or `ImageId,Label` counting from 1 if `ids` is None.

        Args:
            path: The CSV file to write.
            like: A sample submission, whose header, ids and row order the file copies. The file has probabilities
                if the sample has a column for each class, or one column of fractions for two classes. That
                column gets the probability of the class it is named after, else of the second class.

        Raises:
            UserError: If the ids or classes of `like` do not match, or if `path` cannot be written, is `like`, or
                is an existing file of another kind.
        """
        if like is None:
            return write_csv(path, make_default_submission(self.ids, self.labels))
        columns = fill_sample_submission(like, self.ids, self.labels, self.outputs, self.classes)
        if Path(path).exists() and Path(like).expanduser().samefile(path):
            raise UserError(f"Cannot write {path}: it is the sample submission, `like`. Choose another path.")
        return write_csv(path, columns)

    def _make_columns(self, probabilities: bool = False) -> Columns:
        columns = {"id": np.arange(1, len(self) + 1) if self.ids is None else self.ids, **self._task.make_columns()}
        if probabilities:
            by_class = zip(self.classes or (), self.probabilities.T, strict=True)
            columns |= {f"probability_{name}": column for name, column in by_class}
        return columns

    def __repr__(self) -> str:
        blank = f", {self.blank.sum():,} blank" if self.blank.any() else ""
        return f"Predictions({format_count(len(self), 'row')}, {self._task.description}{blank})"

    def _repr_html_(self) -> str:
        columns = self._make_columns()
        formatters = {"prediction": format_number, "confidence": format_number}
        cells = [map(formatters.get(name, str), column[:PREVIEW_ROW_COUNT]) for name, column in columns.items()]
        caption = f"The first {PREVIEW_ROW_COUNT} of {len(self):,} predictions" if len(self) > PREVIEW_ROW_COUNT else ""
        return TextTable(list(columns), list(zip(*cells, strict=True)), caption).__html__()
