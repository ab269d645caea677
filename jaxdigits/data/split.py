"""`Split`: the inputs, labels and metadata of one set of examples."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from jaxdigits.data.array_validation import describe_shape
from jaxdigits.data.chunking import take_rows
from jaxdigits.data.images import ImageFiles
from jaxdigits.errors import UserError


class TargetNotFoundError(UserError):
    """The data has no column with the name passed as `target`."""


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """N examples, in the order of their source.

    Raises:
        UserError: If `x` and `y` differ in length.
    """

    x: np.ndarray | ImageFiles
    """(N, H, W, C) uint8 or float32 images, (N, F) float32 features, or N image files that are not yet decoded."""
    y: np.ndarray | None = None
    """(N,) raw labels, not class indices, or regression targets. None if the split is unlabeled."""
    ids: np.ndarray | None = None
    """(N,) strings: the id column of a table, or the paths of image files."""
    columns: tuple[str, ...] | None = None
    """The F feature names of a table with a header."""
    source: str = "the data"
    """The name of the split in error messages, usually its path."""
    target: str | None = None
    """The name of the column that `y` was read from."""
    column_errors: Mapping[str, str] = field(default_factory=dict)
    """The error message for each column with an invalid cell. These columns are excluded from `x`."""

    def __post_init__(self) -> None:
        if self.y is not None and len(self.y) != len(self.x):
            raise UserError(f"{self.source} has {len(self):,} examples but {len(self.y):,} labels. They must match.")

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: ArrayLike | slice) -> Self:
        """Select a subset of the examples.

        Args:
            rows: Integer indices, an (N,) boolean mask, or a slice.

        Returns:
            A split with the selected rows of `x`, `y` and `ids`.

        Raises:
            IndexError: If an index is out of range, or a mask has the wrong length.
        """
        if not isinstance(rows, slice):
            rows = np.arange(len(self))[np.asarray(rows)] if np.size(rows) else np.empty(0, int)
        x = self.x[rows] if isinstance(self.x, ImageFiles) or isinstance(rows, slice) else take_rows(self.x, rows)
        y, ids = (None if values is None else values[rows] for values in (self.y, self.ids))
        return replace(self, x=x, y=y, ids=ids)

    def validate_columns(self) -> None:
        """Check that no column was excluded from `x` because of an invalid cell.

        Raises:
            UserError: With the first message in `column_errors`.
        """
        if self.column_errors:
            raise UserError(next(iter(self.column_errors.values())))

    def __repr__(self) -> str:
        inputs = "image files" if isinstance(self.x, ImageFiles) else describe_shape(self.x.shape[1:])
        return f"Split({len(self):,} examples, {inputs}, {'unlabelled' if self.y is None else 'labelled'})"
