"""`Table`: named Arrow columns, before any is assigned a role."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pyarrow as pa
import pyarrow.compute as pc

from jaxdigits.data.archives import check_memory_to_read
from jaxdigits.data.naming_conventions import is_id_name, normalize_column_name
from jaxdigits.errors import UserError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Table:
    """Numeric or string columns. `locate_row` formats a row index for error messages."""

    columns: dict[str, pa.ChunkedArray]
    source: str
    has_header: bool = True
    locate_row: Callable[[int], str] = lambda index: f"row {index + 1}"

    @classmethod
    def from_arrow(cls, table: pa.Table, source: str) -> Self:
        """Create a table whose columns are cast to integers, float64 or strings."""
        columns = name_columns(table.column_names, list(map(_cast_column, table.columns)), source)
        return cls(columns, source, has_header=not are_default_names(list(columns)))

    @classmethod
    def from_dataframe(cls, frame: "pd.DataFrame", source: str) -> Self:
        """Create a table from the columns of `frame`, and from its index if that is named like an id."""
        if is_id_name(str(frame.index.name)) and frame.index.name not in frame.columns:
            frame = frame.reset_index()
        columns = (series if series.dtype.kind in "biuf" else series.astype("string") for _, series in frame.items())
        arrays = [pa.array(column, from_pandas=True) for column in columns]
        return cls.from_arrow(pa.table(arrays, names=list(map(str, frame.columns))), source)

    def get_text(self, name: str) -> pa.ChunkedArray:
        """Return the column `name` as trimmed strings, with "" for nulls."""
        return pc.utf8_trim_whitespace(self.columns[name].cast(pa.string())).fill_null("")

    def format_cell_error(self, name: str, row: int, reason: str, hint: str = "Correct it, or drop the row.") -> str:
        cell = self.get_text(name)[row].as_py()
        description = f"{cell[:40]!r} {reason}" if cell else "the value is missing"
        return f"{self.source}, {self.locate_row(row)}, column {name!r}: {description}. {hint}"


def name_columns(names: Sequence[str], columns: Sequence[pa.ChunkedArray], source: str) -> dict[str, pa.ChunkedArray]:
    """Map `names` to `columns`, dropping a saved pandas index and unnamed blank columns."""
    if not columns or not len(columns[0]):
        raise UserError(f"{source} has no rows of data.")
    column_by_name, seen_names = {}, set()
    for number, (name, column) in enumerate(zip(names, columns, strict=True), start=1):
        name = name.strip()
        if name.startswith(("Unnamed: 0", "__index_level_")) or (not name and (number == 1 or is_blank(column))):
            continue
        name = name or f"column {number}"
        if normalize_column_name(name) in seen_names:
            raise UserError(f"{source} has two columns named {name!r}. Rename or remove one.")
        column_by_name[name] = column
        seen_names.add(normalize_column_name(name))
    return column_by_name


def is_blank(column: pa.ChunkedArray) -> bool:
    return not pc.any(pc.match_substring_regex(column.cast(pa.string()), r"\S")).as_py()


def are_default_names(names: Sequence[str]) -> bool:
    """Return whether `names` are pandas' default column names: 0, 1, 2 and so on."""
    return list(names) == list(map(str, range(len(names))))


def read_parquet(path: Path) -> Table:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            check_memory_to_read(path, 2 * file.metadata.num_rows * file.metadata.num_columns)
            return Table.from_arrow(file.read(), str(path))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as a Parquet table of numbers and strings: {error}") from error


def _cast_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_integer(column.type):
        return column
    if pa.types.is_boolean(column.type):
        return column.cast(pa.uint8())
    return column.cast(pa.float64() if pa.types.is_floating(column.type) else pa.string())
