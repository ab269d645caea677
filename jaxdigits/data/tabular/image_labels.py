"""Labeling image files from a table, such as Kaggle's `train.csv` next to `train/`."""

from dataclasses import replace
from pathlib import Path

from jaxdigits.data.naming_conventions import get_file_name
from jaxdigits.data.split import Split
from jaxdigits.data.tabular.column_roles import find_target_column
from jaxdigits.data.tabular.numeric_parsing import parse_target_column
from jaxdigits.data.tabular.table import Table
from jaxdigits.errors import UserError, format_list, log


def join_image_labels(images: Split, table: Table, target: str | None, *, warn_if_unlabeled: bool) -> Split:
    """Label each of `images` from the row of `table` that contains its file name or stem."""
    paths = list(map(Path, () if images.ids is None else images.ids.tolist()))
    file_names = {name for path in paths for name in (path.name, path.stem)}

    def count_matches(column: str) -> int:
        return len(file_names.intersection(map(get_file_name, table.get_text(column).unique().to_pylist())))

    key = max(table.columns, key=count_matches)
    others = [name for name in table.columns if name != key]
    target = find_target_column(table, target, optional=True) or (others[0] if len(others) == 1 else None)
    if target is None or (labels := parse_target_column(table, target)) is None:
        if warn_if_unlabeled:
            choices = format_list(others)
            log.warning("Found no labels in %s. Set `target` (--target) to one of: %s.", table.source, choices)
        return images
    row_by_name: dict[str, int] = {}
    for row, cell in enumerate(table.get_text(key).to_pylist()):
        if row_by_name.setdefault(get_file_name(cell), row) != row:
            raise UserError(table.format_cell_error(key, row, "is listed twice"))
    rows = [row_by_name.get(path.name, row_by_name.get(path.stem, -1)) for path in paths]
    if unlisted := [str(path) for path, row in zip(paths, rows, strict=True) if row < 0]:
        missing = format_list(unlisted, 3)
        raise UserError(f"Column {key!r} of {table.source} does not list {missing}. Add or remove them.")
    return replace(images, y=labels[rows], target=target)
