"""The JSON records of runs and studies. Each stores its format version and a checksum of its content."""

import json
from pathlib import Path
from typing import Any

from jaxdigits.errors import UserError
from jaxdigits.utils.filesystem import translate_storage_errors, write_atomically
from jaxdigits.utils.hashing import compute_sha256


class InvalidRecordError(UserError):
    """The file is missing or fails its checksum."""


def write_record(path: Path, record: dict[str, Any], version: int) -> None:
    record = {"format": version, **record}
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(record | {"sha256": compute_sha256({}, record)}, indent=2), "utf-8")


def read_record(path: Path, max_version: int) -> dict[str, Any]:
    """Return the verified record at `path`.

    Raises:
        InvalidRecordError: The file is missing or corrupt.
        StorageError: An I/O operation failed.
        UserError: The record's format is newer than `max_version`.
    """
    with translate_storage_errors(f"read {path}"):
        try:
            content = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise InvalidRecordError(f"{path.parent} is not a run: {path.name} does not exist.") from None
    try:
        record = json.loads(content)
        is_valid, is_newer = record.pop("sha256") == compute_sha256({}, record), record["format"] > max_version
    except (ValueError, KeyError, TypeError, AttributeError):
        is_valid = is_newer = False
    if is_newer:
        raise UserError(f"{path} has format {record['format']}, expected at most {max_version}. Upgrade jaxdigits.")
    if not is_valid:
        raise InvalidRecordError(f"{path} is corrupt or was edited. Restore a copy, or choose another directory.")
    return record
