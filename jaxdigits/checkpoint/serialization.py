"""Reading and writing one Orbax checkpoint. It stores a checksum, because Orbax does not detect a flipped bit."""

import json
import logging
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from absl.logging import get_absl_logger

from jaxdigits.checkpoint.schema import flatten_tree
from jaxdigits.utils.filesystem import StorageError, is_gcs_path, list_names, translate_storage_errors
from jaxdigits.utils.hashing import Arrays, compute_sha256

# TensorStore raises ValueError for corrupt data and for I/O errors. Only the latter have one of these status codes,
# an errno other than ENOENT, or an HTTP status other than 404 and 416 (a range beyond a truncated object).
_IO_ERROR_PATTERN = re.compile(
    r"\b(ABORTED|CANCELLED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED|UNAVAILABLE):"
    r"|os_error_code='(?!2')|http_response_code='(?!404|416)|curl_code="
)

_orbax_lock = threading.RLock()


class Checkpoint(NamedTuple):
    arrays: Arrays
    metadata: dict[str, Any]  # JSON data


def is_committed(path: Path) -> bool:
    """Return whether the numbered directory `path` is a complete checkpoint, without importing Orbax.

    Orbax commits a local checkpoint by renaming it, and one in a bucket by adding a marker file.
    """
    names = list_names(path)
    return bool(names & {"arrays", "facts"}) and (not is_gcs_path(path) or "commit_success.txt" in names)


def write_checkpoint(directory: Path, checkpoint: Checkpoint, on_start: Callable[[int], None]) -> int:
    """Write the next checkpoint in `directory`, read it back, and return its number, which `on_start` gets first."""
    arrays = {name: array for name, array in checkpoint.arrays.items() if array.size}  # Orbax rejects empty arrays
    signed = {"facts": checkpoint.metadata, "sha256": compute_sha256(arrays, checkpoint.metadata)}
    with silence_orbax() as orbax_io, orbax_io.open_manager(directory) as manager:
        on_start(number := (manager.latest_step() or 0) + 1)
        try:
            manager.save(number, args=orbax_io.build_save_args(arrays, signed), force=True)
        finally:
            if not is_gcs_path(directory):  # Orbax leaves a failed save's files on a disk that may be full
                for temporary_path in directory.glob("*.orbax-checkpoint-tmp*"):
                    shutil.rmtree(temporary_path, ignore_errors=True)
        if read_checkpoint(directory / str(number)) is None:
            manager.delete(number)
            raise StorageError(f"Cannot write a checkpoint to {directory}: it failed verification when read back.")
    return number


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint at `path`, or None if it is corrupt. Raises `StorageError` on an I/O error."""
    with translate_storage_errors(f"read {path}"), silence_orbax() as orbax_io:
        try:
            signed = json.loads((path / "facts" / "metadata").read_bytes())
            (path / "arrays" / "_METADATA").read_bytes()  # Orbax would report a failed stat as a missing file
            checkpoint = Checkpoint(flatten_tree(orbax_io.restore_arrays(path / "arrays")), signed["facts"])
            return checkpoint if compute_sha256(*checkpoint) == signed["sha256"] else None
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, AssertionError) as error:
            if _IO_ERROR_PATTERN.search(str(error)):
                raise
            return None


def delete_checkpoints(directory: Path, numbers: Collection[int]) -> None:
    with silence_orbax() as orbax_io, orbax_io.open_manager(directory) as manager:
        for number in sorted(numbers):
            manager.delete(number)


@contextmanager
def silence_orbax() -> Iterator[Any]:
    """Yield the module `orbax_io`, with Orbax's logging disabled and the root logger's configuration protected."""
    with _orbax_lock, ExitStack() as stack:  # the logging state and Orbax's operation counter are global
        absl_logger = get_absl_logger()
        stack.callback(setattr, absl_logger, "disabled", absl_logger.disabled)
        absl_logger.disabled = True
        # absl calls `basicConfig` if the root logger has no handler. `lastResort` behaves as having none does.
        if not logging.root.handlers and logging.lastResort:
            logging.root.addHandler(logging.lastResort)
            stack.callback(logging.root.removeHandler, logging.lastResort)
        from jaxdigits.checkpoint import orbax_io

        yield orbax_io
