"""Inferring the role of each column of a table: id, target, pixel or feature."""

import math

import numpy as np

from jaxdigits.data.array_validation import is_square, validate_inputs
from jaxdigits.data.chunking import iter_chunk_slices
from jaxdigits.data.labels import is_one_hot, parse_labels
from jaxdigits.data.naming_conventions import (
    PIXEL_NAME,
    has_id_suffix,
    is_id_name,
    make_natural_sort_key,
    normalize_column_name,
)
from jaxdigits.data.split import Split, TargetNotFoundError
from jaxdigits.data.tabular.numeric_parsing import parse_columns, parse_target_column
from jaxdigits.data.tabular.table import Table
from jaxdigits.errors import UserError, format_list, log

DEFAULT_TARGET_NAMES = ("label", "labels", "class", "target", "y")
_TOTALS_ROW_NAMES = ("total", "totals", "sum", "grand total")


def convert_table(
    table: Table, target: str | None = None, *, infer_target: bool = True, target_optional: bool = False
) -> Split:
    """Convert `table` to a split. `target_optional` allows a missing `target`; `infer_target=False` reads no labels."""
    _reject_totals_row(table)
    target = find_target_column(table, target, target_optional) if infer_target else None
    one_hot_names = _find_one_hot_columns(table) if infer_target and target is None else []
    other_names = [name for name in table.columns if name != target and name not in one_hot_names]
    id_names = [name for index, name in enumerate(other_names) if _is_id_column(table, name, is_first=index == 0)]
    input_names = [name for name in other_names if name not in id_names]

    if pixel_names := _find_pixel_columns(table, input_names):
        image_size = math.isqrt(len(pixel_names))
        x = validate_inputs(_parse_matrix(table, pixel_names).reshape(-1, image_size, image_size), table.source)
        columns, column_errors = None, dict[str, str]()
        _warn_ignored_columns(table, sorted(set(input_names) - set(pixel_names)), "are not pixels")
    else:
        x, columns, column_errors = _parse_features(table, input_names)
    y = parse_target_column(table, target) if target else _decode_one_hot(table, one_hot_names)
    ids = np.array(table.get_text(id_names[0]).to_pylist()) if id_names else None
    return Split(x, y, ids, columns, table.source, target if y is not None else None, column_errors)


def find_target_column(table: Table, target: str | None, optional: bool) -> str | None:
    """Return the column that matches `target`, or the default target column if `target` is None."""
    name_by_key = {normalize_column_name(name): name for name in table.columns}
    if target is not None:
        if (key := normalize_column_name(str(target))) in name_by_key:
            return name_by_key[key]
        if not optional:
            names = format_list(table.columns)
            raise TargetNotFoundError(f"{table.source} has no column {target!r}. Choose from: {names}.")
    if not table.has_header:
        return _find_headerless_target(table)
    matches = [name_by_key[key] for key in DEFAULT_TARGET_NAMES if key in name_by_key and target is None]
    if len(matches) > 1 and normalize_column_name(matches[1]) != "y":
        log.warning("Using %r, not %r, as the target of %s. Set `target` to choose.", *matches[:2], table.source)
    return matches[0] if matches else None


def _find_headerless_target(table: Table) -> str | None:
    """Return the first of n² + 1 columns, or the last if only the first is constant."""
    names = list(table.columns)
    if len(names) <= 64 or not is_square(len(names) - 1):
        return None
    if len(table.columns[names[0]].unique()) == 1 and len(table.columns[names[-1]].unique()) > 1:
        log.warning("Using the last column of %s as the target, because the first is constant.", table.source)
        return names[-1]
    return names[0]


def _find_one_hot_columns(table: Table) -> list[str]:
    """Find columns such as `label_cat` and `label_dog`, as `pandas.get_dummies` names them."""
    for prefix in DEFAULT_TARGET_NAMES[:-1]:
        names = [name for name in table.columns if name.lower().startswith(f"{prefix}_")]
        if len(names) > 1 and all(len(table.columns[name].unique()) <= 2 for name in names):
            return names
    return []


def _decode_one_hot(table: Table, names: list[str]) -> np.ndarray | None:
    if not names:
        return None
    matrix = _parse_matrix(table, names)
    if not (is_valid := is_one_hot(matrix)).all():
        location = f"{table.source}, {table.locate_row(int(is_valid.argmin()))}"
        raise UserError(f"{location}: the columns {format_list(names)} must contain a single 1 among 0s.")
    return parse_labels([name.partition("_")[2] for name in names])[matrix.argmax(axis=1)]


def _is_id_column(table: Table, name: str, is_first: bool) -> bool:
    """Match `id`, and match `PassengerId` only if it is first and unique, unlike a feature such as `shop_id`."""
    column = table.columns[name]
    return is_id_name(name) or (is_first and has_id_suffix(name) and len(column.unique()) == len(column))


def _find_pixel_columns(table: Table, names: list[str]) -> list[str]:
    """Return the columns `pixel0`, `pixel1`... or `1x1`, `1x2`... in row-major order, if their count is square."""
    matches = {name: match for name in names if (match := PIXEL_NAME.fullmatch(normalize_column_name(name)))}
    if is_square(len(matches)):
        return sorted(matches, key=lambda name: make_natural_sort_key(name.casefold()))
    if len(matches) > 8 and is_square(len(matches) + 1):
        numbers = {int(match[1]) for match in matches.values() if match[1]}
        missing = [number for number in range(1, max(numbers, default=0)) if number not in numbers]
        hint = f"Restore the missing column{f' (number {missing[0]})' if len(missing) == 1 else ''}."
        expected = f"{len(matches) + 1} for a square image"
        raise UserError(f"{table.source} has {len(matches)} pixel columns, expected {expected}. {hint}")
    return []


def _parse_features(table: Table, names: list[str]) -> tuple[np.ndarray, tuple[str, ...] | None, dict[str, str]]:
    """Return the `x`, `columns` and `column_errors` of a split."""
    if not names:
        raise UserError(f"{table.source} has no inputs: its columns, {format_list(table.columns)}, are ids or labels.")
    if not table.has_header:  # columns are matched by position, so none can be dropped
        return validate_inputs(_parse_matrix(table, names), table.source), None, {}
    values, errors, text_columns = parse_columns(table, names)
    if not values:
        raise UserError(next(iter(errors.values()), f"{table.source} has no numeric columns."))
    _warn_ignored_columns(table, text_columns, "contain text (encode them as numbers to use them)")
    may_be_pixels = len({name.rstrip("0123456789") for name in values}) == 1 and is_square(len(values))  # f0 to f783
    names = sorted(values, key=make_natural_sort_key) if may_be_pixels else list(values)
    x = validate_inputs(_stack_columns([values[name] for name in names]), table.source, infer_images=may_be_pixels)
    return x, tuple(names), errors


def _parse_matrix(table: Table, names: list[str]) -> np.ndarray:
    """Parse columns that must all be numeric into an (N, len(names)) array."""
    values, errors, text_columns = parse_columns(table, names)
    if errors:
        raise UserError(next(iter(errors.values())))
    if text_columns:
        hint = f"If this column contains the labels, set `target` to {text_columns[0]!r}."
        raise UserError(table.format_cell_error(text_columns[0], 0, "is not a number", hint))
    return _stack_columns(list(values.values()))


def _stack_columns(columns: list[np.ndarray]) -> np.ndarray:
    dtype = np.uint8 if all(column.dtype == np.uint8 for column in columns) else np.float32
    x = np.empty((len(columns[0]), len(columns)), dtype)
    for rows in iter_chunk_slices(x.shape):  # each chunk is transposed within the CPU cache
        x[rows] = np.array([column[rows] for column in columns], dtype).T
    return x


def _reject_totals_row(table: Table) -> None:
    for name in list(table.columns)[:1]:
        cells, last_row = table.get_text(name), len(table.columns[name]) - 1
        if cells[-1].as_py().casefold() in _TOTALS_ROW_NAMES and cells.index(cells[-1]).as_py() == last_row:
            raise UserError(table.format_cell_error(name, last_row, "starts a row of totals", "Delete that row."))


def _warn_ignored_columns(table: Table, names: list[str], reason: str) -> None:
    if names:
        log.warning("Ignoring the columns of %s that %s: %s.", table.source, reason, format_list(names))
