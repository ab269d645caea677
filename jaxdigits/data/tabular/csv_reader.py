"""CSV reader. Infers the delimiter, title rows and header from the first records; Arrow parses the body."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from jaxdigits.data.archives import read_bytes
from jaxdigits.data.naming_conventions import PIXEL_NAME, normalize_column_name
from jaxdigits.data.tabular.table import Table, are_default_names, is_blank, name_columns
from jaxdigits.errors import UserError

_DELIMITERS = "\t;,| "  # tab and semicolon come first, since files that use them may have decimal commas
_SAMPLE_RECORD_COUNT = 24
_BLOCK_BYTES = 4 << 20  # Arrow has an overhead per column and block, so wide tables need large blocks
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


class _Record(NamedTuple):
    line_number: int  # of its first line, one-based
    cells: list[str]
    nonempty: set[int]  # column indices
    numeric: set[int]  # column indices


def read_csv(path: Path, *, needs_header: bool = False) -> Table:
    """Read a delimited UTF-8 file, which may be compressed, into a table."""
    content = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    try:
        return _parse_table(content, str(path), needs_header)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as 'CSV UTF-8'.") from error
    except (csv.Error, pa.ArrowInvalid) as error:
        raise UserError(f"Cannot read {path} as CSV: {error}. Check its quotation marks.") from error


def _parse_table(content: bytes, source: str, needs_header: bool) -> Table:
    for delimiter in _DELIMITERS + ",":  # a single-column file falls through to the final comma
        sample = list(islice(_iter_records(content, delimiter), _SAMPLE_RECORD_COUNT))
        if sample and len(_find_typical_record(sample).cells) > 1:
            break
    if not sample:
        raise UserError(f"{source} is empty.")

    typical = _find_typical_record(sample)
    while len(sample) > 1 and _is_title(sample[0], sample[1], typical):
        del sample[0]
    header = sample.pop(0) if _is_header(sample[0], typical) else None
    if needs_header and not header:
        raise UserError(f"{source} has no header. Add a first row that names the columns, such as `id,label`.")
    if not sample:
        raise UserError(f"{source} has no rows of data.")
    names = _get_column_names(header, typical) if header else [str(index + 1) for index in range(len(typical.cells))]

    def iter_body() -> Iterator[tuple[int, list[str]]]:
        return (row for row in _iter_rows(content, delimiter) if row[0] >= sample[0].line_number)

    try:
        columns = _parse_body(content, delimiter, sample[0].line_number, names)
    except pa.ArrowInvalid:
        for line_number, cells in iter_body():
            if len(cells) != len(names):
                mismatch = f"the table has {len(names)} columns, but this row has {len(cells)}"
                raise UserError(f"{source}, line {line_number}: {mismatch}. Correct it, or drop the row.") from None
        raise
    if not header and is_blank(columns[-1]):
        del names[-1], columns[-1]
    column_by_name = name_columns(names, columns, source)
    has_header = header is not None and not are_default_names(list(column_by_name))
    return Table(column_by_name, source, has_header, lambda row: f"line {next(islice(iter_body(), row, None))[0]}")


def _iter_lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _iter_rows(content: bytes, delimiter: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each non-blank row. Slow: only for the sample and for error messages."""
    reader, line_number = csv.reader(_iter_lines(content), delimiter=delimiter, strict=strict), 1
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield line_number, cells
        line_number = reader.line_num + 1


def _iter_records(content: bytes, delimiter: str) -> Iterator[_Record]:
    for line_number, cells in _iter_rows(content, delimiter):
        nonempty = {index for index, cell in enumerate(cells) if cell}
        yield _Record(line_number, cells, nonempty, {index for index in nonempty if _NUMBER.fullmatch(cells[index])})


def _find_typical_record(sample: list[_Record]) -> _Record:
    """Return a data row: among the records of the most common length, the last with the most numeric cells."""
    column_count = Counter(len(record.cells) for record in reversed(sample)).most_common(1)[0][0]
    candidates = (record for record in reversed(sample) if len(record.cells) == column_count)
    return max(candidates, key=lambda record: len(record.numeric))


def _is_title(record: _Record, next_record: _Record, typical: _Record) -> bool:
    """Return whether `record` precedes the table. A data row with missing values must never match."""
    data_columns = typical.nonempty - {0}
    spans_table = data_columns <= record.nonempty
    if record.cells[0].startswith("#"):  # numpy.savetxt writes its header as a comment
        return not (spans_table and next_record.numeric)
    if spans_table:
        return False
    is_single_text_cell = len(record.nonempty) == 1 and not record.numeric
    precedes_header = bool(typical.numeric) and not next_record.numeric and data_columns <= next_record.nonempty
    return is_single_text_cell or precedes_header


def _is_header(record: _Record, typical: _Record) -> bool:
    cells = [cell for cell in record.cells if cell]
    if are_default_names(cells) and record is not typical:  # pandas' default names, or a row of small integers
        return len(cells) > 4 or not record.cells[0] or not all(typical.cells[i].isdigit() for i in typical.numeric)
    has_text_above_numbers = bool(typical.numeric & (record.nonempty - record.numeric))
    numbers = [record.cells[index] for index in record.numeric]
    numbers_are_names = all(map(str.isdigit, numbers)) and len(set(numbers)) == len(numbers)
    return (has_text_above_numbers and numbers_are_names) or not (record.numeric or typical.numeric)


def _get_column_names(header: _Record, typical: _Record) -> list[str]:
    """Return the cells of `header`, padded or truncated if it differs from the data by trailing delimiters."""
    names, column_count = [header.cells[0].removeprefix("# "), *header.cells[1:]], len(typical.cells)
    if names[0] == "#" and len(names) > column_count:  # the comment marker of a space-delimited file
        return names[1:]
    if max(header.nonempty | typical.nonempty) < min(len(names), column_count):
        return [*names, *[""] * column_count][:column_count]
    return names


def _parse_body(content: bytes, delimiter: str, first_line_number: int, names: list[str]) -> list[pa.ChunkedArray]:
    """Parse the non-blank rows from `first_line_number` on into strings, or well-formed pixel columns into uint8."""
    offset = sum(len(line.encode()) for line in islice(_iter_lines(content), first_line_number - 1))
    has_quotes = content.find(b'"', offset) >= 0
    if has_quotes and content.count(b'"', offset) % 2:  # Arrow accepts an unclosed quote; the strict reader raises
        for _ in _iter_rows(content, delimiter, strict=True):
            pass
    keys = list(map(str, range(len(names))))
    read_table = partial(
        arrow_csv.read_csv,
        pa.py_buffer(content).slice(offset),
        arrow_csv.ReadOptions(column_names=keys, block_size=_BLOCK_BYTES),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=has_quotes,
            invalid_row_handler=lambda row: "error" if row.text.replace(delimiter, "").strip() else "skip",
        ),
    )
    types = [pa.uint8() if PIXEL_NAME.fullmatch(normalize_column_name(name)) else pa.string() for name in names]
    if pa.uint8() in types:
        with suppress(pa.ArrowInvalid):  # a blank row, or another kind of cell, which the strings will explain
            column_types = dict(zip(keys, types, strict=True))
            return read_table(arrow_csv.ConvertOptions(column_types=column_types, null_values=[])).columns
    table = read_table(arrow_csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())))
    nonblank_masks = (pc.match_substring_regex(column, r"[^\s\pZ]") for column in table.columns)
    first_mask = next(nonblank_masks)
    return (table if pc.all(first_mask).as_py() else table.filter(reduce(pc.or_, nonblank_masks, first_mask))).columns
