"""Writing CSV files, with protection against spreadsheet formula injection."""

import csv
import os
import re
from collections.abc import Callable
from functools import partial
from typing import TextIO

import numpy as np

from jaxdigits.data.naming_conventions import NUMBER_PATTERN
from jaxdigits.evaluation.overwriting import require_replaceable_csv
from jaxdigits.utils.filesystem import PathLike, write_atomically

Columns = dict[str, np.ndarray]

is_number = re.compile(NUMBER_PATTERN, re.ASCII).fullmatch
_starts_formula = re.compile(r"\s*[=+\-@]").match


def escape_formulas(column: np.ndarray, is_exempt: Callable[[str], object] = lambda cell: False) -> np.ndarray:
    """Prefix an apostrophe to each cell that a spreadsheet would evaluate, unless it is a number or `is_exempt`."""
    column = np.asarray(column)
    if np.issubdtype(column.dtype.type, np.number):
        return column
    cells = [str(cell) for cell in column.tolist()]
    formulas = {cell for cell in cells if _starts_formula(cell) and not is_number(cell) and not is_exempt(cell)}
    return np.array([f"'{cell}" if cell in formulas else cell for cell in cells], dtype=object)


def write_csv(destination: PathLike | TextIO, columns: Columns) -> None:
    """Write `columns` to a stream, or atomically to a path. NaN becomes an empty cell. Formulas are not escaped."""
    if isinstance(destination, str | os.PathLike):
        require_replaceable_csv(destination, list(columns))
        # surrogateescape preserves the bytes of ids that are file names and not valid UTF-8.
        open_text = partial(open, mode="w", encoding="utf-8", errors="surrogateescape", newline="")
        with write_atomically(destination) as temporary_path, open_text(temporary_path) as file:
            write_csv(file, columns)
        return
    writer = csv.writer(destination, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(zip(*(map(str, _clear_nan(column)) for column in columns.values()), strict=True))


def _clear_nan(column: np.ndarray) -> np.ndarray:
    has_nan = column.dtype.kind == "f" and np.isnan(column).any()
    return np.where(np.isnan(column), "", column.astype(str)) if has_nan else column
