"""Building the columns of a Kaggle submission, optionally from a sample submission."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np

from jaxdigits.data import Classes
from jaxdigits.data.naming_conventions import MISSING_PATTERN, get_file_name, has_id_suffix, is_id_name
from jaxdigits.errors import UserError, format_list, log
from jaxdigits.evaluation.csv_writer import Columns, escape_formulas, is_number
from jaxdigits.utils.filesystem import PathLike
from jaxdigits.utils.formatting import format_count

# Matches labels such as "+", "-ve" and "@home". A grader needs them unescaped, and they cannot call a function.
_HARMLESS_FORMULA = re.compile(r"[+\-@]\w*|=")


def make_default_submission(ids: np.ndarray | None, labels: np.ndarray) -> Columns:
    """Return the columns `id,label`, or `ImageId,Label` counting from 1 if `ids` is None."""
    if ids is None:
        return {"ImageId": np.arange(1, len(labels) + 1), "Label": _escape_and_warn(labels)}
    return {"id": _escape_and_warn(ids), "label": _escape_and_warn(labels)}


def fill_sample_submission(
    path: PathLike, ids: np.ndarray | None, labels: np.ndarray, outputs: np.ndarray, classes: Classes | None
) -> Columns:
    """Return the sample submission at `path` with its placeholders replaced. The arrays are those of `Predictions`."""
    sample = read_sample_submission(path)
    # The id column has unique values, unlike placeholders. Ties are broken by name, then by position.
    id_column = max(sample, key=lambda name: (_is_unique(sample[name]), is_id_name(name), has_id_suffix(name)))
    placeholders = {name: column for name, column in sample.items() if name != id_column}
    try:
        indices = _match_ids(sample[id_column].tolist(), ids, len(labels))
        columns = _fill_placeholders(placeholders, labels, outputs, classes)
    except UserError as error:
        raise UserError(f"Cannot write a submission like {path}. {error}") from None
    return sample | {name: column[indices] for name, column in columns.items()}


def read_sample_submission(path: PathLike) -> Columns:
    """Read every cell as unparsed text."""
    from jaxdigits.data.tabular import read_csv

    table = read_csv(Path(path).expanduser(), needs_header=True)
    return {name: table.get_text(name).to_numpy() for name in table.columns}


def _is_unique(column: np.ndarray) -> bool:
    return len(set(column)) == len(column)


def _match_ids(sample_ids: list[str], prediction_ids: np.ndarray | None, prediction_count: int) -> np.ndarray:
    """Return the index of the prediction for each of `sample_ids`. Predictions without ids are taken in order."""
    hint = "Predict on the complete test set of this sample submission."
    sizes = f"It has {format_count(len(sample_ids), 'row')} for {format_count(prediction_count, 'prediction')}."
    if prediction_ids is None:
        if prediction_count != len(sample_ids):
            raise UserError(f"{sizes} {hint}")
        return np.arange(prediction_count)

    ids = list(map(str, prediction_ids))
    best_match: tuple[int, list[str], list[str]] = (-1, [], [])
    normalizers: list[Callable[[str], str]] = [str.strip, get_file_name, _get_stem, _normalize_integer]
    # The strictest match wins. Sample ids are normalized last, since the ".b" of "a.b" may be part of the id.
    for normalize_sample_id, normalize_id in combinations_with_replacement(normalizers, 2):
        keys, sample_keys = list(map(normalize_id, ids)), list(map(normalize_sample_id, sample_ids))
        match_count = len(set(keys) & set(sample_keys))
        if match_count == len(keys) == len(sample_keys):
            index_by_key = {key: index for index, key in enumerate(keys)}
            return np.array([index_by_key[key] for key in sample_keys], dtype=int)
        if match_count > best_match[0]:
            best_match = match_count, keys, sample_keys

    _, keys, sample_keys = best_match
    counts, sample_counts = Counter(keys), Counter(sample_keys)
    mismatches = {
        "Sample ids with no prediction": [i for i, key in zip(sample_ids, sample_keys, strict=True) if not counts[key]],
        "Ids missing from the sample": [i for i, key in zip(ids, keys, strict=True) if not sample_counts[key]],
        "Ids predicted more than once": [i for i, key in zip(ids, keys, strict=True) if counts[key] > 1],
        "Duplicate sample ids": [key for key, count in sample_counts.items() if count > 1],
    }
    details = " ".join(f"{kind}: {format_list(values)}." for kind, values in mismatches.items() if values)
    raise UserError(f"{sizes} {details} {hint}")


def _get_stem(path: str) -> str:
    return re.sub(r"\.[A-Za-z]\w*$", "", get_file_name(path))  # the ".5" of "1.5" is not an extension


def _normalize_integer(path: str) -> str:
    """Map "007" and "7.0" to "7" without parsing a float, which would round long ids."""
    return re.sub(r"^0*(\d+)(\.0*)?$", r"\1", _get_stem(path))


def _fill_placeholders(
    placeholders: Columns, labels: np.ndarray, outputs: np.ndarray, classes: Classes | None
) -> Columns:
    """Return labels or probabilities for each column of `placeholders`, in prediction order."""
    if not placeholders:
        raise UserError("It has only one column. Expected an id column and at least one prediction column.")
    if classes is None:
        if len(placeholders) > 1:
            raise UserError(f"It has the columns {format_list(placeholders)}, but a regression predicts one value.")
        return dict.fromkeys(placeholders, labels)

    class_names = list(map(str, classes))
    if len(placeholders) > 1:
        indices = _match_columns_to_classes(list(placeholders), class_names)
        return {name: outputs[:, index] for name, index in zip(placeholders, indices, strict=True)}

    [(name, column)] = placeholders.items()
    values = {cell.strip() for cell in column}
    present = {value for value in values if re.search(r"\w", value) and not re.fullmatch(MISSING_PATTERN, value)}
    unknown = sorted(present - set(class_names))
    if any(is_number(text := value.replace(",", ".")) and 0 < float(text) < 1 for value in unknown):
        if len(classes) != 2:
            raise UserError(f"Column '{name}' is a binary probability, but the model has {len(classes)} classes.")
        positive_index = class_names.index(name) if name in class_names else 1
        log.info("Submission column '%s' is the probability of class '%s'.", name, class_names[positive_index])
        return {name: outputs[:, positive_index]}
    if unknown:
        actual, expected = format_list(unknown), format_list(class_names)
        mismatch = f"column '{name}' contains {actual}, but the model's classes are {expected}"
        is_numeric = all(map(is_number, unknown))
        if values.isdisjoint(class_names) and is_numeric != all(map(is_number, class_names)):
            # Numbering the names alphabetically would be a guess, and a wrong guess silently scores near zero.
            raise UserError(
                f"Its {mismatch}, and the mapping is unknown. Use the competition's class names in the training "
                "data, or rename the classes in that order with dataclasses.replace(predictions, classes=...)."
            )
        if len(values) > 1 or not is_numeric:  # a constant number is only a placeholder
            log.warning("The sample submission's %s. Check that the competition uses these names.", mismatch)
    return {name: _escape_and_warn(labels, values)}


def _match_columns_to_classes(columns: list[str], class_names: list[str]) -> list[int]:
    """Return each column's class index, by name. Case, or a prefix as in `Class_1` and `c0`, may differ."""
    for normalize in (str, str.casefold, lambda name: re.sub(r"^\D+(?=\d+$)", "", name)):
        index_by_name = {normalize(name): index for index, name in enumerate(class_names)}
        indices = [index_by_name.get(normalize(name.strip()), -1) for name in columns]
        if sorted(indices) == list(range(len(class_names))):
            return indices
    requirement = f"Its {len(columns)} prediction columns must be the model's {len(class_names)} classes."
    names = format_list(sorted(set(columns) ^ set(class_names)))
    raise UserError(f"{requirement} Unmatched names: {names}. Use the column names as classes in the training data.")


def _escape_and_warn(column: np.ndarray, sample_values: Collection[str] = ()) -> np.ndarray:
    """Escape formulas that are neither harmless nor in `sample_values`, and warn if any cell changes."""
    escaped = escape_formulas(column, lambda cell: cell in sample_values or _HARMLESS_FORMULA.fullmatch(cell))
    changed = {str(old) for old, new in zip(column, escaped, strict=True) if isinstance(new, str) and new != str(old)}
    if changed:
        effect = "so the submission prefixes it with an apostrophe. A grader will read that as a different value"
        log.warning("A spreadsheet would evaluate %s as a formula, %s.", format_list(sorted(changed)), effect)
    return escaped
