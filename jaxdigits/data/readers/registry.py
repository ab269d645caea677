"""The registry of file formats. To add a format, write a reader function and add an entry to `FORMATS`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxdigits.data.archives import get_decompressed_name, is_compressed, is_hidden_file
from jaxdigits.data.dataset import Dataset, make_split
from jaxdigits.data.images import IMAGE_SUFFIXES
from jaxdigits.data.naming_conventions import INPUT_TOKENS, LABEL_TOKENS, tokenize_name
from jaxdigits.data.readers.idx import read_idx
from jaxdigits.data.readers.image_directory import make_image_split
from jaxdigits.data.readers.numpy_arrays import read_npy, read_npz
from jaxdigits.errors import UserError

PairingKey = tuple[str, ...]

_IDX_TOKEN = r"idx\d?|ubyte"


@dataclass(frozen=True)
class ReadOptions:
    target: str | None = None
    keys: Sequence[str] | None = None
    target_optional: bool = False  # a test table may have no target column
    archive_depth: int = 0  # the number of archives that enclose the file
    label_file_cache: dict[Path, dict[PairingKey, Path]] = field(default_factory=dict)  # by directory


@dataclass(frozen=True)
class Format:
    """A format that stores a whole dataset: `read(path, options)` returns a `Dataset`."""

    name: str
    pattern: str  # searched for in the lowercase file name, without .gz or .zip
    read: Callable[..., Any]
    reads_compressed: bool = False

    def load(self, path: Path, options: ReadOptions) -> Dataset:
        return self.read(path, options)


class TableFormat(Format):
    """A tabular format: `read(path)` returns a `Table`."""

    def load(self, path: Path, options: ReadOptions) -> Dataset:
        split = import_tabular().convert_table(self.read(path), options.target, target_optional=options.target_optional)
        return Dataset.from_splits({"all": split})


class ArrayFormat(Format):
    """A format that stores one array: `read(path)` returns it. Labels are in a sibling file with a matching name."""

    def load(self, path: Path, options: ReadOptions) -> Dataset:
        name, y = get_decompressed_name(path), None
        if is_label_file(name):
            raise UserError(f"{path} is named like a label file. Pass the matching input file, or their directory.")
        if path.parent not in options.label_file_cache:
            options.label_file_cache[path.parent] = _index_label_files(path.parent)
        if label_path := options.label_file_cache[path.parent].get(_get_pairing_key(name)):
            y = (find_format(get_decompressed_name(label_path)) or IDX_FORMAT).read(label_path)
        return Dataset.from_splits({"all": make_split(self.read(path), y, str(path))})


def import_tabular() -> ModuleType:
    """Import the `tabular` package on first use, because PyArrow is slow to import."""
    return import_module("jaxdigits.data.tabular")


def _read_image_file(path: Path, options: ReadOptions) -> Dataset:
    return Dataset.from_splits({"all": make_image_split([path], None, str(path))})


IDX_FORMAT = ArrayFormat("IDX (*-ubyte)", rf"(^|[\W_])({_IDX_TOKEN})(?![^\W_])", read_idx, reads_compressed=True)
CSV_FORMAT = TableFormat(".csv or .tsv", r"\.[ct]sv$", lambda path: import_tabular().read_csv(path), True)
IMAGE_FORMAT = Format("images", f"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})$", _read_image_file)

# In order of precedence, for a directory that has the same data in several formats.
FORMATS = [
    IDX_FORMAT,
    ArrayFormat(".npy", r"\.npy$", read_npy),
    Format(".npz", r"\.npz$", lambda path, options: read_npz(path, options.keys)),
    TableFormat(".parquet", r"\.(parquet|pq)$", lambda path: import_tabular().read_parquet(path)),
    CSV_FORMAT,
    IMAGE_FORMAT,
]


def find_format(name: str) -> Format | None:
    """Return the format whose pattern matches last in the file `name`, so that `idx_7.png` is an image."""
    name = re.sub(r"\.(gz|zip)$", "", name.lower())
    format_by_offset = {match.end(): entry for entry in FORMATS if (match := re.search(entry.pattern, name))}
    return format_by_offset[max(format_by_offset)] if format_by_offset else None


def describe_formats() -> str:
    return ", ".join(file_format.name for file_format in FORMATS)


def is_label_file(name: str) -> bool:
    """Match label arrays, such as `y_train.npy` and `train-labels-idx1-ubyte`."""
    return not (LABEL_TOKENS | {"idx1"}).isdisjoint(tokenize_name(name)) and isinstance(find_format(name), ArrayFormat)


def read_file(path: Path, options: ReadOptions) -> Dataset:
    name = get_decompressed_name(path)
    # These suffixes are not registered: in a directory, such files are more often documentation than data.
    file_format = CSV_FORMAT if name.lower().endswith((".txt", ".data")) else find_format(name)
    if file_format is None:
        supported = f"The supported formats are {describe_formats()}, and a directory or .zip of these."
        raise UserError(f"Cannot infer the format of {path} from its name. {supported} Save a spreadsheet as CSV.")
    if is_compressed(path) and not file_format.reads_compressed:
        raise UserError(f"Decompress {path} first: {file_format.name} cannot be read from a compressed file.")
    return file_format.load(path, options)


def _index_label_files(directory: Path) -> dict[PairingKey, Path]:
    """Index label files by pairing key. The first name wins, so an uncompressed file overrides its compressed copy."""
    paths = (path for path in directory.iterdir() if is_label_file(path.name) and not is_hidden_file(path.name))
    return {_get_pairing_key(path.name): path for path in sorted(filter(Path.is_file, paths), reverse=True)}


def _get_pairing_key(name: str) -> PairingKey:
    """Return the tokens that an input file shares with its label file: `train` for `train-images-idx3-ubyte.gz`."""
    ignored = INPUT_TOKENS | LABEL_TOKENS | {"gz", "zip"}
    return tuple(token for token in tokenize_name(name) if token not in ignored and not re.fullmatch(_IDX_TOKEN, token))
