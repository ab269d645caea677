"""Parsing table cells as numbers and labels. An invalid or ambiguous cell is reported with its location."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxdigits.data.array_validation import is_finite_float32
from jaxdigits.data.labels import are_class_labels, parse_labels
from jaxdigits.data.naming_conventions import MISSING_PATTERN, NUMBER_PATTERN
from jaxdigits.data.tabular.table import Table
from jaxdigits.errors import UserError

_NUMBER, _MISSING = f"^{NUMBER_PATTERN}$", f"^{MISSING_PATTERN}$"
_DECIMAL_COMMA_NUMBER = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_GROUPED_NUMBER = r"^[+-]?\d{1,3}([.,'\pZ]\d{3})+([.,]\d+)?$"


class ParsedColumns(NamedTuple):
    """Each column name is in exactly one field."""

    values: dict[str, np.ndarray]
    errors: dict[str, str]
    text_columns: list[str]


def parse_columns(table: Table, names: list[str]) -> ParsedColumns:
    """Parse the columns `names` as numbers. The decimal separator is inferred once for the whole table."""
    cast = {name: _try_numeric_cast(table.columns[name]) for name in names}
    texts = {name: pc.replace_substring(table.get_text(name), "\u2212", "-") for name in names if cast[name] is None}
    samples = [column.slice(0, 500) for column in table.columns.values() if pa.types.is_string(column.type)]
    uses_decimal_comma = any(map(_has_decimal_comma, [*texts.values(), *samples]))

    parsed = ParsedColumns({}, {}, [])
    for name, values in cast.items():
        if values is None:
            text = pc.replace_substring(texts[name], ",", ".") if uses_decimal_comma else texts[name]
            values = _parse_floats(text)
            if _is_text_column(text, values):
                parsed.text_columns.append(name)
                continue
        if message := _find_cell_error(table, name, values, uses_decimal_comma):
            parsed.errors[name] = message
        else:
            parsed.values[name] = values
    return parsed


def parse_target_column(table: Table, name: str) -> np.ndarray | None:
    """Return (N,) class labels or regression targets, or None if every cell is missing, as in a test table."""
    text = table.get_text(name)
    is_missing = _match_cells(text, _MISSING)
    if is_missing.all():
        return None
    if is_missing.any():
        raise UserError(table.format_cell_error(name, int(is_missing.argmax()), "denotes a missing value"))
    labels = parse_labels(text.to_pylist())
    if labels.dtype.kind != "U" or _match_cells(text, r"^\d+$").all() or _match_cells(text, "(?i)^(true|false)$").all():
        return labels
    parsed = parse_columns(table, [name])
    if (y := parsed.values.get(name)) is not None:
        return y.astype(np.int64) if are_class_labels(y) else y
    # Classes such as 0-9 and A-F mix numbers and text. One text cell among numbers, or any among decimals, is a typo.
    is_number = _match_cells(text, f"{_NUMBER}|{_DECIMAL_COMMA_NUMBER}|{_GROUPED_NUMBER}")
    if is_number.mean() > 0.5 and ((~is_number).sum() <= 1 or _match_cells(text, r"^[+-]?\d*[.,]\d*[1-9]").any()):
        raise UserError(parsed.errors[name])
    return labels


def _try_numeric_cast(column: pa.ChunkedArray) -> np.ndarray | None:
    """Cast a well-formed column with Arrow, else return None. Pixels become uint8, to save memory."""
    if not pa.types.is_string(column.type):
        return column.to_numpy()
    for dtype in (pa.uint8(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            column.slice(0, 8).cast(dtype)  # fail early: a failing cast still scans the whole column
            return column.cast(dtype).to_numpy()
    return None


def _parse_floats(text: pa.ChunkedArray) -> np.ndarray:
    """Parse numbers and booleans as float64, with NaN for any other cell."""
    for literal, digit in (("true", "1"), ("false", "0")):
        text = pc.replace_substring_regex(text, f"(?i)^{literal}$", digit)
    return pc.if_else(pc.match_substring_regex(text, _NUMBER), text, "nan").cast(pa.float64()).to_numpy()


def _is_text_column(text: pa.ChunkedArray, values: np.ndarray) -> bool:
    """Match names, comments and codes such as `C85`. Dates and prices such as `$5` count as invalid numbers."""
    present_count = (~_match_cells(text, _MISSING)).sum()
    return bool(np.isnan(values).all() and _match_cells(text, r"^\PL*\d").sum() < present_count / 2)


def _find_cell_error(table: Table, name: str, values: np.ndarray, uses_decimal_comma: bool) -> str | None:
    """Return the message for the first ambiguous cell of the column, else for its first invalid cell."""
    if values.dtype.kind != "f":
        return None
    is_invalid = ~is_finite_float32(values)
    if not is_invalid.any() and not uses_decimal_comma:
        return None
    text = table.get_text(name)
    is_ambiguous = _has_ambiguous_separator(text, "." if uses_decimal_comma else ",")
    # A cell such as 1.5 shows that the points of this column are decimal separators.
    if is_ambiguous.any() and (not uses_decimal_comma or (is_ambiguous == _match_cells(text, r"\.")).all()):
        hint = "Save the table with decimal points, and no thousands separators."
        return table.format_cell_error(name, int(is_ambiguous.argmax()), "has an ambiguous separator", hint)
    if is_invalid.any():
        hint = "Correct it, or drop the row or the column."
        return table.format_cell_error(name, int(is_invalid.argmax()), "is not a finite number", hint)
    return None


def _has_decimal_comma(text: pa.ChunkedArray) -> bool:
    has_comma = _match_cells(text, _DECIMAL_COMMA_NUMBER)
    return bool(has_comma.any() and (has_comma & ~_has_ambiguous_separator(text, ",")).any())


def _has_ambiguous_separator(text: pa.ChunkedArray, separator: str) -> np.ndarray:
    """Return a mask of cells such as 1,234, where `separator` may be a thousands or a decimal separator."""
    return _match_cells(text, rf"^[+-]?[1-9]\d{{0,2}}[{separator}]\d{{3}}$")


def _match_cells(text: pa.ChunkedArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy()
