"""Output paths and overwrite protection: an output may replace only an empty file or one of its own kind."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxdigits.data.naming_conventions import infer_split_name, tokenize_name
from jaxdigits.errors import UserError
from jaxdigits.utils.filesystem import PathLike, parse_path, translate_storage_errors

_PREFIX_BYTES = 1 << 20  # enough for a header with a column for each class
_PREDICTION_HEADERS = (["id", "label", "confidence"], ["id", "prediction"])
_SUBMISSION_HEADERS = (["id", "label"], ["ImageId", "Label"])


def resolve_output_path(out: PathLike | None, run_directory: Path | None, default_name: str) -> Path:
    """Return `out`, else `default_name` in `run_directory`."""
    if out:
        return parse_path(out)
    if run_directory is None:
        raise UserError("`out` is required, because this run has no output directory.")
    return run_directory / default_name


def require_replaceable(path: Path, kind: str, is_same_kind: Callable[[str], bool]) -> None:
    """Raise a `UserError` if `path` exists, is not empty, and `is_same_kind` rejects the start of its text."""
    with translate_storage_errors(f"write {path}"):
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                prefix = file.read(_PREFIX_BYTES).decode(errors="replace").replace("\r\n", "\n")
            if not prefix or is_same_kind(prefix):
                return
    raise UserError(f"Cannot write {path}: it exists and is not a {kind}. Choose another path, or delete it first.")


def require_replaceable_csv(destination: PathLike, header: Sequence[str]) -> None:
    """Raise a `UserError` unless `destination` may be replaced by predictions with the columns `header`."""
    path = parse_path(destination)
    # A submission's header can equal that of a label table, which load_data identifies by its file name.
    tokens = set(tokenize_name(path.name))
    has_data_name = infer_split_name(path.name) or "labels" in tokens
    is_label_table = has_data_name and tokens.isdisjoint({"submission", "predictions"})

    def is_predictions_file(prefix: str) -> bool:
        try:
            actual = next(csv.reader(prefix.splitlines(keepends=True)))
        except csv.Error:
            return False
        if actual[:3] in _PREDICTION_HEADERS or path.name == "submission.csv":
            return True
        return actual in (list(header), *_SUBMISSION_HEADERS) and not is_label_table

    require_replaceable(path, "predictions file or a submission with these columns", is_predictions_file)
