"""Local and `gs://` paths: parsing, listing, atomic writes and I/O errors. Also the cache directory."""

import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import platformdirs

from jaxdigits.errors import UserError

PathLike = str | os.PathLike[str]


class StorageError(UserError):
    """An I/O operation failed. This implies nothing about the validity of the stored data."""


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of `JAXDIGITS_CACHE`, else of the user's cache directory. It may not exist."""
    return Path(os.environ.get("JAXDIGITS_CACHE") or platformdirs.user_cache_dir("jaxdigits")) / name


def is_gcs_path(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def parse_path(path: PathLike) -> Path:
    """Return an `epath.Path`, which has pathlib's interface, for a `gs://` URL, and a `pathlib.Path` otherwise.

    Never pass the result to `pathlib.Path`, which turns a URL into a local path.
    """
    text = os.fspath(path)
    if not re.match(r"gs:/|\w{2,}://", text):
        return Path(text)
    # gcsfs expands wildcards when it deletes, and Orbax truncates a URL at "?" or "#".
    if not re.fullmatch(r"gs://[\w.-]+(/[^*?#\[\]]*)?", text) or "/../" in f"{text}/":
        raise UserError(f"Unsupported URL {text!r}: expected a str gs://BUCKET/PREFIX without *?#[] or '..'.")
    from etils import epath  # slow to import

    return cast(Path, epath.Path(text))


def list_names(directory: Path) -> set[str]:
    """Return the entry names of `directory`, if it exists. Unlike `glob` and `exists`, this raises I/O errors."""
    if is_gcs_path(directory):
        from etils.epath.backend import fsspec_backend

        fsspec_backend.fs(directory).invalidate_cache()  # gcsfs caches listings without expiry
        if not directory.exists():
            return set()
    try:
        return {path.name for path in directory.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


@contextmanager
def translate_storage_errors(operation: str) -> Iterator[None]:
    """Raise "Cannot `operation`" as a `StorageError`. The storage clients share no exception base class."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        code = re.search(r"(?:os_error_code='|Errno )(\d+)", str(error))  # TensorStore embeds errno in a long message
        reason = os.strerror(int(code[1])) if code else f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        raise StorageError(f"Cannot {operation}: {reason}.") from error


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a local temporary path to write. It atomically replaces `path`, local or `gs://`, if the block succeeds."""
    path = parse_path(path)
    try:
        yield from _upload_on_success(path) if is_gcs_path(path) else _rename_on_success(path)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


def _rename_on_success(path: Path) -> Iterator[Path]:
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _upload_on_success(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        yield (temporary_path := Path(directory, path.name))
        with translate_storage_errors(f"write {path}"):
            path.write_bytes(temporary_path.read_bytes())
