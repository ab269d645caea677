"""`load_data`: dispatch from any supported data source to its reader."""

import difflib
import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from jaxdigits.data.archives import LARGE_DATA_HINT
from jaxdigits.data.concatenation import concatenate_splits
from jaxdigits.data.dataset import Dataset, is_dataframe, read_dataframe
from jaxdigits.data.naming_conventions import normalize_column_name
from jaxdigits.data.readers.directory import read_path
from jaxdigits.data.readers.downloads import DOWNLOADS, download_dataset
from jaxdigits.data.readers.registry import ReadOptions
from jaxdigits.data.readers.tfds import read_tfds
from jaxdigits.data.split import TargetNotFoundError
from jaxdigits.errors import UserError
from jaxdigits.utils.filesystem import PathLike

if TYPE_CHECKING:
    import pandas as pd

type DataSource = Dataset | PathLike | Sequence[PathLike] | pd.DataFrame | ArrayLike
"""Anything that `load_data` accepts."""

SAMPLE_NAME = "mnist-sample"
SAMPLE_DIRECTORY = Path(__file__).parent / "mnist_sample"


def load_data(source: DataSource, *, target: str | None = None, keys: Sequence[str] | None = None) -> Dataset:
    """Load a dataset from a path, a name or in-memory data.

    Args:
        source: A file or directory; one of the names "mnist", "fashion-mnist", "kannada-mnist", "mnist-sample"
            (bundled) and "tfds:NAME"; a DataFrame; an array of unlabeled (N, H, W[, C]) images or (N, F) features;
            a list of paths, which are concatenated for prediction; or a `Dataset`, which is returned unchanged.
        target: The table column or TFDS feature to predict. Defaults to a column named "label", "labels", "class",
            "target" or "y".
        keys: The names of the input array and, optionally, the label array of an `.npz` file.

    Returns:
        The dataset, with the splits that `source` defines, or a single split named "all".

    Raises:
        UserError: If `source` is missing, corrupt, ambiguous or too large, or has no column `target`.
    """
    options = ReadOptions(target, keys)
    if isinstance(source, Dataset):
        loaded_targets = {normalize_column_name(split.target or "") for split in source.splits.values()}
        if target is not None and normalize_column_name(str(target)) not in loaded_targets:
            hint = "Pass it to load_data."
            raise TargetNotFoundError(f"This dataset is already loaded without target={target!r}. {hint}")
        return source
    if isinstance(source, str | os.PathLike):
        dataset, path = _read_source(source, options), Path(source).expanduser()
        dataset.origin = {"source": str(path.absolute() if path.exists() else source), "target": target, "keys": keys}
        return dataset
    if is_dataframe(source):
        return Dataset.from_splits({"all": read_dataframe(source, "the DataFrame", target)})
    if isinstance(source, list | tuple) and source and all(isinstance(item, str | os.PathLike) for item in source):
        datasets = [_read_source(item, options) for item in source]
        if len(datasets) == 1:
            return datasets[0]
        last_splits = [list(dataset.splits.values())[-1] for dataset in datasets]
        return Dataset.from_splits({"all": concatenate_splits(last_splits)})
    return Dataset(source)


def load_labeled_data(source: DataSource, target: str | None, keys: Sequence[str] | None = None) -> Dataset:
    """Load `source` with the `target` of training if it has that column, else with the default target."""
    try:
        return load_data(source, target=target, keys=keys)
    except TargetNotFoundError:
        return load_data(source, keys=keys)


def _read_source(source: PathLike, options: ReadOptions) -> Dataset:
    """Read a path or a dataset name. An existing path takes precedence."""
    path = Path(source).expanduser()
    if source and os.path.exists(path):  # noqa: PTH110  Path.exists raises on a name that is too long
        try:
            return read_path(path, options)
        except MemoryError:
            raise UserError(f"Reading {path} ran out of memory. {LARGE_DATA_HINT}") from None
    if source == SAMPLE_NAME:
        return read_path(SAMPLE_DIRECTORY, options)
    if str(source) in DOWNLOADS:
        return read_path(download_dataset(str(source)), options)
    if str(source).startswith("tfds:"):
        return read_tfds(str(source).removeprefix("tfds:"), options.target)
    names = [*DOWNLOADS, SAMPLE_NAME]
    siblings = glob.glob(f"{glob.escape(str(path.parent))}/*")  # noqa: PTH207  Path.glob raises likewise
    matches = difflib.get_close_matches(str(source), [*names, *map(os.path.normpath, siblings)], n=1, cutoff=0.8)
    hint = f" Did you mean '{matches[0]}'?" if matches else ""
    raise UserError(f"No such file or directory: '{source}'.{hint} Pass a path, {', '.join(names)} or tfds:NAME.")
