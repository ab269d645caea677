"""Readers for `.npy` and `.npz` files. Nothing is ever unpickled."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from jaxdigits.data.archives import check_memory_to_read, translate_read_errors, validate_archive_size
from jaxdigits.data.chunking import MEMMAP_THRESHOLD_BYTES
from jaxdigits.data.dataset import Dataset, make_split
from jaxdigits.data.naming_conventions import INPUT_TOKENS, LABEL_TOKENS, infer_split_name, tokenize_name
from jaxdigits.errors import UserError, format_list, make_unknown_name_error

KeysBySplit = Mapping[str, tuple[str, str | None]]  # the names of the input array and the label array


def read_npy(path: Path) -> np.ndarray:
    """Read an `.npy` file. A large file is memory-mapped."""
    with _translate_numpy_errors(path):
        values = np.lib.format.open_memmap(path, "r")  # validates the header against the file size
    return values if values.nbytes > MEMMAP_THRESHOLD_BYTES else np.array(values)


def read_npz(path: Path, keys: Sequence[str] | None) -> Dataset:
    """Read the arrays named by `keys`, which default to `x` and `y`, or to Keras's `x_train`, `y_train` and so on."""
    with _translate_numpy_errors(path):
        with zipfile.ZipFile(path) as archive:
            check_memory_to_read(path, validate_archive_size(path, archive))
        with np.load(path, allow_pickle=False) as arrays:
            selected = _infer_keys(arrays.files, path) if keys is None else _validate_keys(keys, arrays.files, path)
            splits = {name: make_split(arrays[x], arrays.get(y), f"{path} ({x})") for name, (x, y) in selected.items()}
    return Dataset.from_splits(splits)


def _validate_keys(keys: Sequence[str], names: list[str], path: Path) -> KeysBySplit:
    keys = [keys] if isinstance(keys, str) else keys
    if len(keys) not in (1, 2):
        raise UserError(f"`keys` must name the inputs and optionally the labels, such as ('x', 'y'), got {keys!r}.")
    for key in keys:
        if key not in names:
            raise make_unknown_name_error(f"array in {path}", key, names)
    return {"all": (keys[0], keys[1] if len(keys) == 2 else None)}


def _infer_keys(names: list[str], path: Path) -> KeysBySplit:
    if len(names) == 1:
        return {"all": (names[0], None)}
    tokens = {name: set(tokenize_name(name)) for name in names}
    input_names = [name for name in names if INPUT_TOKENS & tokens[name]]
    label_names = [name for name in names if LABEL_TOKENS & tokens[name] and "names" not in tokens[name]]
    x, y = ({infer_split_name(name) or "all": name for name in group} for group in (input_names, label_names))
    is_unambiguous = len(x) == len(input_names) and len(y) == len(label_names) and y.keys() <= x.keys()
    if not y or not is_unambiguous or ("all" in x and len(x) > 1):
        naming_hint = "Name them x and y (or x_train, y_train, x_test, y_test)"
        keys_hint = "select the inputs and labels: load_data(path, keys=('inputs', 'labels')), or --keys inputs,labels"
        raise UserError(f"{path} contains the arrays {format_list(names)}. {naming_hint}, or {keys_hint}.")
    return {split_name: (name, y.get(split_name)) for split_name, name in x.items()}


@contextmanager
def _translate_numpy_errors(path: Path) -> Iterator[None]:
    try:
        with translate_read_errors(path):
            yield
    except UserError:
        raise
    except (ValueError, OverflowError, MemoryError) as error:
        is_pickled = "object" in str(error).lower()
        reason = "it contains pickled objects, which are never loaded" if is_pickled else f"it is corrupt ({error})"
        raise UserError(f"Cannot read {path}: {reason}. Save it again as arrays of numbers or strings.") from error
