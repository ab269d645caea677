"""Label validation and encoding. Labels match by name across formats: the directory `7` is the IDX label 7."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxdigits.errors import UserError, format_list, log

ClassName = int | str
Classes = tuple[ClassName, ...]

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}(\.0*)?")
_ZERO_PADDED = re.compile(r"0[0-9]")


def validate_labels(values: ArrayLike, source: str) -> np.ndarray:
    """Validate labels or regression targets. One-hot rows become class indices, and shape (N, 1) becomes (N,)."""
    try:
        y = np.array(values)
    except ValueError as error:
        raise UserError(f"The labels of {source} must have the same shape for every example.") from error
    if y.dtype.kind in "OST":
        items = [item.decode(errors="replace") if isinstance(item, bytes) else item for item in y.ravel().tolist()]
        is_present = [isinstance(item, str) or (np.isscalar(item) and item == item) for item in items]
        _check_present(np.array(is_present, bool).reshape(y.shape), source)
        y = np.array(items).reshape(y.shape)
    if y.ndim not in (1, 2) or y.dtype.kind not in "buifU":
        raise UserError(f"The labels of {source} are {y.dtype} of shape {y.shape}. Expected (N,) numbers or strings.")
    if y.dtype.kind == "f":
        _check_present(np.isfinite(y), source)
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    if y.ndim == 2 and y.dtype.kind != "U" and is_one_hot(y).all():
        return y.argmax(axis=1)
    return y.astype(y.dtype.newbyteorder("="), copy=False)


def is_one_hot(matrix: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the rows of the (N, K) `matrix` that have a single 1 among 0s."""
    return np.isin(matrix, (0, 1)).all(axis=1) & (matrix.sum(axis=1) == 1)


def parse_labels(strings: Sequence[str] | np.ndarray) -> np.ndarray:
    """Parse `strings` as int64 if all are integers without zero padding (`007`), else normalize them as text."""
    unique_strings, inverse = np.unique(np.asarray(strings, str), return_inverse=True)
    names = [unicodedata.normalize("NFC", " ".join(string.split())) for string in unique_strings.tolist()]
    if all(_INTEGER.fullmatch(name) and not _ZERO_PADDED.match(name) for name in names):
        return np.array([_canonicalize_label(name) for name in names], np.int64)[inverse]
    return np.array(names)[inverse]


def are_class_labels(y: np.ndarray) -> bool:
    """Return whether `y` is a vector of strings or integer values, and so is valid for classification."""
    return y.ndim == 1 and (y.dtype.kind != "f" or bool(_is_integer(y).all()))


def normalize_class_labels(y: np.ndarray, source: str = "the data") -> np.ndarray:
    """Return the class labels `y` as int64 or strings, independent of their original dtype."""
    y = np.asarray(y)
    if y.ndim != 1:
        actual = f"have {y.shape[-1]} values per row, and are not one-hot (a single 1 among 0s)"
        raise UserError(f'The labels of {source} {actual}. Pass one class per row, or set task="regression".')
    if not are_class_labels(y):
        index = int(np.argmin(_is_integer(y)))
        label = f"The label {y[index]:g} in row {index + 1} of {source}"
        raise UserError(f'{label} is not an integer or a class name. For continuous targets, set task="regression".')
    return y.astype(np.int64) if y.dtype.kind in "buif" else parse_labels(y)


def find_classes(y: np.ndarray, source: str = "the data") -> Classes:
    """Return the sorted distinct labels of `y`. The position of a label in the result is its class index."""
    names = np.unique(normalize_class_labels(y, source)).tolist()
    keys = [unicodedata.normalize("NFKC", str(name)).casefold().rstrip(".") for name in names]
    key_counts = Counter(keys)
    if similar_names := [name for name, key in zip(names, keys, strict=True) if key_counts[key] > 1]:
        message = "These labels are nearly identical, but are treated as different classes: %s."
        log.warning(message, format_list(similar_names))
    return tuple(names)


def encode_labels(y: np.ndarray, classes: Sequence[ClassName], source: str) -> np.ndarray:
    """Return the (N,) int32 index in `classes` of each label of `y`."""
    index_by_name = {_canonicalize_label(name): index for index, name in enumerate(classes)}
    index_by_name |= {name: index for index, name in enumerate(classes)}  # `01` and `1` may be different classes
    names, inverse = np.unique(normalize_class_labels(y, source), return_inverse=True)
    indices = [index_by_name.get(name, index_by_name.get(_canonicalize_label(name), -1)) for name in names.tolist()]
    encoded = np.array(indices, np.int32)[inverse]
    if (encoded < 0).any():
        row = int(np.argmax(encoded < 0))
        label = f"The label {names[inverse[row]].item()!r} in row {row + 1} of {source}"
        known = f"{len(classes)} known classes ({_format_classes(classes)})"
        raise UserError(f"{label} is not one of the {known}. Correct it, or train on data with this class.")
    return encoded


def _format_classes(classes: Sequence[ClassName]) -> str:
    first = classes[0]
    if isinstance(first, int) and list(classes) == list(range(first, first + len(classes))):
        return f"{first} to {classes[-1]}"
    return format_list(classes)


def _canonicalize_label(name: ClassName) -> ClassName:
    """Map equivalent spellings, such as `1`, `1.0` and `true`, to one value."""
    if isinstance(name, str) and _INTEGER.fullmatch(name):
        return int(name.partition(".")[0])
    return {"false": 0, "true": 1}.get(str(name).lower(), name)


def _is_integer(y: np.ndarray) -> np.ndarray:
    return (y == np.rint(y)) & (np.abs(y) < np.float64(2**63))


def _check_present(is_present: np.ndarray, source: str) -> None:
    if not is_present.all():
        row = np.argwhere(~np.atleast_1d(is_present))[0, 0]
        raise UserError(f"The label in row {row + 1} of {source} is missing or not finite. Correct it or drop the row.")
