"""Converting the inputs of a split to expected columns, shape and pixel range."""

import math

import numpy as np

from jaxdigits.data.array_validation import describe_shape, fits_uint8
from jaxdigits.data.chunking import compute_value_range, convert_array, iter_chunks
from jaxdigits.data.naming_conventions import normalize_column_name
from jaxdigits.data.split import Split
from jaxdigits.errors import UserError, format_list, log

ValueRange = tuple[float, float]

_MID_GRAY = 127
_MAX_LOW_DEPTH_VALUE = 16  # pixels up to this value have their own scale, like scikit-learn's digits


def convert_inputs(
    split: Split, x: np.ndarray, shape: tuple[int, ...], columns: tuple[str, ...] | None, dtype: str, bounds: ValueRange
) -> np.ndarray:
    """Convert `x`, the inputs of `split`, to (N, *shape). Tables are matched by `columns`, images by pixel `bounds`."""
    if columns and split.columns is not None:
        return _select_columns(split, x.reshape(len(x), -1), columns)
    x = _reshape_inputs(split, x, shape)
    if x.ndim == 2:
        return convert_array(x, np.float32)
    return rescale_pixels(x, compute_value_range(x), bounds, dtype, split.source)


def rescale_pixels(x: np.ndarray, actual: ValueRange, expected: ValueRange, dtype: str, source: str) -> np.ndarray:
    """Convert `x` between the pixel ranges [0, 1] and [0, 255], and reject any other mismatch with `expected`."""
    white_levels = infer_white_level(*actual), infer_white_level(*expected)
    if white_levels == (1, 255) and actual[1] > 0 and expected[1] > _MID_GRAY:
        log.warning("The pixels of %s are in [0, 1], so they are multiplied by 255 to match training.", source)
        if all(np.abs(chunk * 255.0 - np.rint(chunk * 255.0)).max() < 1e-3 for chunk in iter_chunks(x)):
            return convert_array(x, dtype, lambda chunk: np.rint(chunk * 255.0))
        return convert_array(x, np.float32, lambda chunk: chunk * 255.0)
    if white_levels == (255, 1) and (actual[1] > _MID_GRAY or x.dtype == np.uint8):
        log.warning("The pixels of %s are in [0, 255], so they are divided by 255 to match training.", source)
        return convert_array(x, np.float32, lambda chunk: chunk / 255)
    if not _is_compatible_range(actual, expected, x.dtype):
        ranges = f"{actual[0]:g} to {actual[1]:g}, but the model was trained on {expected[0]:g} to {expected[1]:g}"
        hint = "Pass pixels in that range; the model standardizes them itself."
        raise UserError(f"The pixels of {source} range from {ranges}. {hint}")
    return convert_array(x, np.uint8 if dtype == "uint8" and fits_uint8(x) else np.float32)


def infer_white_level(low: float, high: float) -> int | None:
    """Return 1 or 255 for pixels in one of those two standard ranges, else None."""
    if low >= 0 and high <= 1 + 1e-6:
        return 1
    return 255 if low >= 0 and _MAX_LOW_DEPTH_VALUE < high <= 255 else None


def _is_compatible_range(actual: ValueRange, expected: ValueRange, dtype: np.dtype) -> bool:
    """Reject a range that far exceeds `expected`, or that is far narrower, unless it is that of a dark uint8 image."""
    white_level = infer_white_level(*expected)
    (low, high), tolerance = ((0, white_level), 0.25) if white_level else (expected, 1)
    span = high - low
    is_too_wide = actual[0] < low - tolerance * span or actual[1] > high + tolerance * span
    is_too_narrow = 0 < actual[1] - actual[0] < span / _MAX_LOW_DEPTH_VALUE and span > _MAX_LOW_DEPTH_VALUE
    return not is_too_wide and (dtype == np.uint8 or not is_too_narrow)


def _select_columns(split: Split, x: np.ndarray, expected: tuple[str, ...]) -> np.ndarray:
    if split.columns == expected:
        return convert_array(x, np.float32)
    available = {normalize_column_name(name): x[:, index] for index, name in enumerate(split.columns or ())}
    if split.target and split.y is not None and split.y.dtype.kind != "U":
        available[normalize_column_name(split.target)] = split.y  # a feature named `y` is inferred to be the target
    missing = [name for name in expected if normalize_column_name(name) not in available]
    for name, message in split.column_errors.items():
        if normalize_column_name(name) in map(normalize_column_name, missing):
            raise UserError(message)
    if missing:
        numeric = format_list(split.columns or ()) or "none"
        hint = f"add the columns {format_list(missing)}. Its numeric columns are {numeric}."
        raise UserError(f"{split.source} is missing features that the model was trained on: {hint}")
    return np.stack([available[normalize_column_name(name)] for name in expected], axis=1, dtype=np.float32)


def _reshape_inputs(split: Split, x: np.ndarray, expected: tuple[int, ...]) -> np.ndarray:
    split.validate_columns()  # features are matched by position here, so an excluded column would shift the others
    actual = x.shape[1:]
    if math.prod(actual) == math.prod(expected) and (actual == expected or 1 in (len(actual), len(expected))):
        return x.reshape(len(x), *expected)
    hint = ""
    if split.target and actual == (math.prod(expected) - 1,):
        hint = f" Its column {split.target!r} was read as the target: rename it if it is a feature."
    elif x.size == math.prod(expected):
        hint = " For a single example, pass x[None]."
    mismatch = f"{split.source} has {describe_shape(actual)}, but the model takes {describe_shape(expected)}."
    raise UserError(mismatch + hint)
