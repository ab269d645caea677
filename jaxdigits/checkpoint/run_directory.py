"""The run directory, local or in a bucket: the manifest `run.json` and the numbered `checkpoints/`.

During an overwrite, `replacement.json` is the new run's manifest. Its `replaces` lists the previous run's checkpoints.
"""

import errno
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax

from jaxdigits.checkpoint import serialization
from jaxdigits.checkpoint.records import InvalidRecordError, read_record, write_record
from jaxdigits.checkpoint.serialization import Checkpoint
from jaxdigits.distributed.multihost import propagate_errors
from jaxdigits.errors import UserError, log
from jaxdigits.utils.filesystem import PathLike, is_gcs_path, list_names, parse_path, translate_storage_errors

FORMAT = 1
STUDY_FILE = "study.json"  # identifies a study directory

Manifest = dict[str, Any]


class StoredRun(NamedTuple):
    """A run's manifest with its newest valid checkpoint."""

    path: Path
    manifest: Manifest
    number: int
    checkpoint: Checkpoint


class RunDirectory:
    """Every process may read, and must enter `locked`. Only process 0 may call the methods that write."""

    def __init__(self, path: PathLike) -> None:
        path = parse_path(path)
        self.path = path if is_gcs_path(path) else path.expanduser().resolve()  # Orbax collapses "link/.." lexically
        self._checkpoints = self.path / "checkpoints"
        self._manifest, self._replacement = self.path / "run.json", self.path / "replacement.json"
        self._known_numbers = set(self.list_checkpoints())

    @property
    def contains_run(self) -> bool:
        return bool(self.list_checkpoints())

    @property
    def contains_study(self) -> bool:
        with translate_storage_errors(f"read {self.path}"):
            return STUDY_FILE in list_names(self.path)

    def list_checkpoints(self, replacement: Manifest | None = None) -> list[int]:
        """Return the numbers of all committed checkpoints, or only those of `replacement`, newest first."""
        with translate_storage_errors(f"read {self._checkpoints}"):
            names = [name for name in list_names(self._checkpoints) if name.isdecimal()]
            numbers = {int(name) for name in names if serialization.is_committed(self._checkpoints / name)}
        return sorted(numbers - set(replacement["replaces"] if replacement else ()), reverse=True)

    def read_manifest(self) -> Manifest:
        return read_record(self._manifest, FORMAT)

    def read_replacement(self) -> Manifest | None:
        """Return the manifest of an unfinished overwrite, if there is one."""
        replacement, current = _read_valid_manifest(self._replacement), _read_valid_manifest(self._manifest)
        return None if replacement and current and replacement["id"] == current["id"] else replacement

    def read(self, replacement: Manifest | None = None) -> StoredRun:
        """Load the run, or its unfinished `replacement`. Skips corrupt checkpoints, but raises on an I/O error."""
        manifest, numbers = replacement or self.read_manifest(), self.list_checkpoints(replacement)
        if not replacement and (excluded := self.read_replacement()) and (newer := self.list_checkpoints(excluded)):
            log.warning("An overwrite of %s is unfinished, so the previous run is used. Resume it.", self.path)
            numbers = [number for number in numbers if number not in newer]
        errors: list[str] = []
        for number in numbers:
            path = self._checkpoints / str(number)
            checkpoint = serialization.read_checkpoint(path)
            if checkpoint and checkpoint.metadata["id"] == manifest["id"]:
                for error in errors:
                    log.warning("The checkpoint %s, so the older %s is used.", error, path)
                return StoredRun(self.path, manifest, number, checkpoint)
            errors.append(f"{path} {'belongs to another run' if checkpoint else 'is corrupt'}")
        if errors:
            raise UserError(f"No checkpoint can be used: {'; '.join(errors)}. Restore a copy, or train again.")
        raise UserError(f"{self.path} has no checkpoint yet. Train it with resume (--resume).")

    def require_writable(self) -> None:
        """Raise if the directory is unwritable or belongs to another program. Creates no directory."""
        if not is_gcs_path(self.path) and any(part.endswith("gs:") for part in self.path.parts):
            raise UserError(f"Orbax reads 'gs:/' anywhere in {self.path} as a URL. Choose another directory.")
        with translate_storage_errors(f"write to {self.path}"):
            is_run = any((self._checkpoints / f"{n}/facts/metadata").exists() for n in self.list_checkpoints())
            for path in (self._manifest, self._replacement, self._checkpoints):
                if path.exists() and not is_run and not _read_valid_manifest(self._manifest):
                    raise UserError(f"{path} is not part of a jaxdigits run. Move it, or choose another directory.")
            ancestors = (path for path in (self._checkpoints, *self._checkpoints.parents) if path.exists())
            probe = (self.path if is_gcs_path(self.path) else next(ancestors)) / f".{uuid.uuid4().hex}"
            try:
                probe.write_bytes(b"probe")
            finally:
                probe.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Raise if another process holds the lock, or has saved since this object was created. This is a collective."""
        with ExitStack() as stack:
            with propagate_errors():
                if jax.process_index() == 0:
                    self._require_sole_writer(has_lock=is_gcs_path(self.path) or self._acquire_lock(stack))
            yield

    def write_checkpoint(self, checkpoint: Checkpoint) -> int:
        """Write and verify a checkpoint, and return its number."""
        self._require_sole_writer()  # the only protection in a bucket, or on a file system without locks
        with translate_storage_errors(f"write a checkpoint to {self._checkpoints}"):
            return serialization.write_checkpoint(self._checkpoints, checkpoint, on_start=self._known_numbers.add)

    def write_replacement(self, manifest: Manifest, replaced_numbers: list[int]) -> None:
        write_record(self._replacement, manifest | {"replaces": replaced_numbers}, FORMAT)

    def write_manifest(self, manifest: Manifest) -> None:
        """Atomically make `manifest` the directory's run. This ends any overwrite."""
        write_record(self._manifest, manifest, FORMAT)
        self.remove_file(self._replacement.name)

    def keep_only(self, numbers: Collection[int]) -> None:
        """Delete all other checkpoints. A failure only wastes space, so it is a warning."""
        try:
            if obsolete := set(self.list_checkpoints()) - set(numbers):
                with translate_storage_errors(f"delete old checkpoints in {self._checkpoints}"):
                    serialization.delete_checkpoints(self._checkpoints, obsolete)
        except UserError as error:
            log.warning("%s", error)

    def remove_file(self, name: str) -> None:
        with translate_storage_errors(f"delete {self.path / name}"):
            (self.path / name).unlink(missing_ok=True)

    def _require_sole_writer(self, has_lock: bool = True) -> None:
        if not (has_lock and self._known_numbers.issuperset(self.list_checkpoints())):
            raise UserError(f"Another process is training in {self.path}. Wait for it, or choose another directory.")

    def _acquire_lock(self, stack: ExitStack) -> bool:
        """Lock until `stack` exits or the process dies. Return False if another process holds the lock."""
        missing_directories = [path for path in (self.path, *self.path.parents) if not path.exists()]
        with translate_storage_errors(f"write to {self.path}"):
            try:
                stack.enter_context(filelock.FileLock(self.path / ".lock", blocking=False))  # creates the directories
            except filelock.Timeout:
                return False
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOTSUP):  # NFS or FUSE without lock support
                    raise
        stack.callback(self._remove_if_unused, missing_directories)
        return True

    def _remove_if_unused(self, directories: list[Path]) -> None:
        """Remove the lock file and `directories` if nothing was saved."""
        if not self._manifest.exists():
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                for directory in directories:
                    directory.rmdir()


def _read_valid_manifest(path: Path) -> Manifest | None:
    with suppress(InvalidRecordError):
        return read_record(path, FORMAT)
    return None
