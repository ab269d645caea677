"""Concatenating the splits of several sources, for prediction."""

import numpy as np

from jaxdigits.data.array_validation import describe_shape
from jaxdigits.data.chunking import compute_value_range, concatenate_arrays
from jaxdigits.data.conversion import convert_inputs
from jaxdigits.data.images import ImageFiles
from jaxdigits.data.naming_conventions import normalize_column_name
from jaxdigits.data.split import Split
from jaxdigits.errors import UserError


def concatenate_splits(splits: list[Split]) -> Split:
    """Concatenate `splits`. Tables keep their common columns, and labels are kept only if every split has them."""
    first = splits[0]
    labels = [split.y for split in splits if split.y is not None and split.y.ndim == 1]
    y = np.concatenate(labels) if len(labels) == len(splits) else None
    ids = np.concatenate(list(map(_get_ids, splits))) if any(split.ids is not None for split in splits) else None
    source = f"{first.source} and {len(splits) - 1:,} more"

    file_groups = [split.x for split in splits if isinstance(split.x, ImageFiles)]
    if len(file_groups) == len(splits):
        return Split(ImageFiles(tuple(path for files in file_groups for path in files.paths)), y, ids, source=source)
    if isinstance(first.x, ImageFiles) or file_groups:
        raise UserError(f"{source} mix image files with tables or arrays. Pass one kind at a time.")

    columns = _find_common_columns(splits) if first.x.ndim == 2 else None
    shape, dtype, bounds = first.x.shape[1:], first.x.dtype.name, compute_value_range(first.x)
    try:
        x = concatenate_arrays([convert_inputs(split, split.x, shape, columns, dtype, bounds) for split in splits])
    except ValueError as error:
        expected = f"{describe_shape(shape)} in the same value range"
        raise UserError(f"Not all of {source} contain {expected}. Pass them one at a time.") from error
    column_errors = {name: message for split in splits for name, message in split.column_errors.items()}
    return Split(x, y, ids, columns, source, first.target if y is not None else None, column_errors)


def _get_ids(split: Split) -> np.ndarray:
    """Return the ids of `split`, which default to `source:row_number`."""
    if split.ids is not None:
        return split.ids.astype(str)
    return np.array([f"{split.source}:{index + 1}" for index in range(len(split))])


def _find_common_columns(splits: list[Split]) -> tuple[str, ...] | None:
    common = set.intersection(*(set(map(normalize_column_name, split.columns or ())) for split in splits))
    return tuple(name for name in splits[0].columns or () if normalize_column_name(name) in common) or None
