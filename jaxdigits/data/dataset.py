"""`Dataset`: a collection of named splits."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from numpy.typing import ArrayLike

from jaxdigits.data.array_validation import validate_inputs
from jaxdigits.data.labels import validate_labels
from jaxdigits.data.split import Split
from jaxdigits.errors import UserError, make_unknown_name_error

SPLIT_NAMES = ("train", "validation", "test")


class Dataset:
    """Named splits: a subset of "train", "validation" and "test", or a single split named "all".

    >>> Dataset(np.zeros((6, 784)), [0, 1, 2, 0, 1, 2])
    Dataset(all=Split(6 examples, 28x28x1 images, labelled))

    Args:
        x: The training inputs: (N, H, W, C) or (N, H, W) images, (N, F) or (N,) features, or a DataFrame.
            Rows that are flattened square images are reshaped.
        y: (N,) class labels or regression targets, (N, K) one-hot labels, or None for unlabeled data.
        validation: The `(x, y)` of the validation split.
        test: The `(x, y)` of the test split. Its `y` may be None.

    Raises:
        UserError: If an array is empty, ragged, channels-first or not finite, or `x` and `y` differ in length.
    """

    splits: dict[str, Split]
    """The splits by name, in the order train, validation, test."""
    sample_submission: Path | None = None
    """The Kaggle sample submission in the data directory, if there is one."""
    origin: Mapping[str, Any] = {"source": None, "target": None, "keys": None}
    """The `load_data` arguments that reload the dataset, if it was loaded from a path or by name."""

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        validation: tuple[ArrayLike, ArrayLike | None] | None = None,
        test: tuple[ArrayLike, ArrayLike | None] | None = None,
    ) -> None:
        splits = {"train": make_split(x, y, "the data" if validation is None and test is None else "the training data")}
        for name, pair in (("validation", validation), ("test", test)):
            if isinstance(pair, tuple | list) and len(pair) == 2:
                splits[name] = make_split(pair[0], pair[1], f"the {name} data")
            elif pair is not None:
                raise UserError(f"`{name}` must be a pair (x, y). For unlabeled data, pass (x, None).")
        self.splits = _normalize_splits(splits)

    @classmethod
    def from_splits(cls, splits: Mapping[str, Split], sample_submission: Path | None = None) -> Self:
        """Create a dataset from existing splits, without validating their arrays again.

        Args:
            splits: The splits by name. A single split is renamed to "all".
            sample_submission: The path of a Kaggle sample submission.

        Returns:
            A dataset that shares the arrays of `splits`.

        Raises:
            UserError: If `splits` is empty, or one of several names is not "train", "validation" or "test".
        """
        dataset = cls.__new__(cls)
        dataset.splits, dataset.sample_submission = _normalize_splits(splits), sample_submission
        return dataset

    def __repr__(self) -> str:
        return f"Dataset({', '.join(f'{name}={split}' for name, split in self.splits.items())})"


def make_split(x: ArrayLike, y: ArrayLike | None, source: str) -> Split:
    """Validate `x` and `y`, and return them as a split. A DataFrame keeps its column names."""
    labels = None if y is None else validate_labels(y, source)
    if is_dataframe(x):
        return replace(read_dataframe(x, source, infer_target=False), y=labels)
    return Split(validate_inputs(x, source), labels, source=source)


def is_dataframe(value: object) -> bool:
    """Detect a DataFrame by duck typing, because pandas is slow to import."""
    return hasattr(value, "columns") and hasattr(value, "iloc")


def read_dataframe(frame: Any, source: str, target: str | None = None, *, infer_target: bool = True) -> Split:
    from jaxdigits.data import tabular  # PyArrow is slow to import

    return tabular.convert_table(tabular.Table.from_dataframe(frame, source), target, infer_target=infer_target)


def _normalize_splits(splits: Mapping[str, Split]) -> dict[str, Split]:
    """Sort `splits` in the order of `SPLIT_NAMES`, or rename a single split to "all"."""
    if not splits:
        raise UserError("`splits` is empty. A dataset needs at least one split.")
    if len(splits) == 1:
        return {"all": next(iter(splits.values()))}
    for name in splits.keys() - SPLIT_NAMES:
        raise make_unknown_name_error("split", name, SPLIT_NAMES)
    return {name: splits[name] for name in SPLIT_NAMES if name in splits}
