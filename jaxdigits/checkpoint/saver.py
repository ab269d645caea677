"""When to save, which checkpoints to retain, and the background thread that writes them."""

import math
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor

import jax

from jaxdigits.checkpoint.run_directory import Manifest, RunDirectory, StoredRun
from jaxdigits.checkpoint.serialization import Checkpoint, silence_orbax
from jaxdigits.distributed.multihost import propagate_errors
from jaxdigits.errors import UserError, log

_FIRST_SAVE_SECONDS = 10.0
_MIN_INTERVAL_SECONDS = 30.0
_WARNING_INTERVAL_SECONDS = 1800.0
# Each save deletes an older checkpoint, and Google Drive counts its Trash against a quota of 15 GB.
_MAX_BYTES_PER_HOUR = 500e6

_writer = ThreadPoolExecutor(1, "jaxdigits-checkpoint")


def compute_default_interval(checkpoint_bytes: int) -> float:
    """Return the seconds between saves, and warn if a crash could lose much training."""
    interval = max(_MIN_INTERVAL_SECONDS, 3600 * checkpoint_bytes / _MAX_BYTES_PER_HOUR)
    if interval > _WARNING_INTERVAL_SECONDS:
        log.warning("Large checkpoints are saved every %.0f minutes. See checkpoint_interval.", interval / 60)
    return interval


class CheckpointSaver:
    """Saves a run into a locked directory. Only process 0 writes.

    A run that is being overwritten keeps its manifest and checkpoints until the new run's final checkpoint is verified.

    Args:
        directory: The run directory.
        manifest: The manifest of the run, without an `id`.
        resumed: The stored run that training continues, if any.
        interval: Seconds from the end of one save to the start of the next. None derives it from the checkpoint size.
    """

    def __init__(
        self, directory: RunDirectory, manifest: Manifest, resumed: StoredRun | None, interval: float | None
    ) -> None:
        self._directory, self._interval = directory, interval
        self._manifest = manifest | {"id": resumed.manifest["id"] if resumed else uuid.uuid4().hex}
        self._retained = [resumed.number] if resumed else []
        self._replaced = resumed.manifest.get("replaces", []) if resumed else []
        self._has_manifest = False
        self._is_writer = jax.process_index() == 0
        self._pending_write: Future[None] = _writer.submit(_import_orbax)
        self._due_at = time.monotonic() + (_FIRST_SAVE_SECONDS if interval is None else interval)
        with propagate_errors():
            if self._is_writer and not resumed and directory.contains_run:
                abandoned = directory.read_replacement()
                self._replaced = abandoned["replaces"] if abandoned else directory.list_checkpoints()
                directory.write_replacement(self._manifest, self._replaced)

    @property
    def is_due(self) -> bool:
        """With an interval of 0, training waits for the pending write instead of skipping the save."""
        return self._is_writer and (self._interval == 0 or time.monotonic() >= self._due_at)

    def save_in_background(self, checkpoint: Checkpoint) -> None:
        """Start a save. A failure is a warning, because a later save may succeed."""
        if self._is_writer:
            self.wait()
            self._due_at = math.inf
            self._pending_write = _writer.submit(self._write_or_warn, checkpoint)

    def save(self, checkpoint: Checkpoint) -> None:
        """Save and wait. This is a collective, and a failure raises on every process."""
        with propagate_errors():
            if self._is_writer:
                _writer.submit(self._write, checkpoint).result()

    def wait(self) -> None:
        self._pending_write.result()

    def _write_or_warn(self, checkpoint: Checkpoint) -> None:
        if self._interval is None:
            self._interval = compute_default_interval(sum(array.nbytes for array in checkpoint.arrays.values()))
        try:
            self._write(checkpoint)
        except UserError as error:
            log.warning("%s Training continues, and the next save will retry.", error)
        finally:
            self._due_at = time.monotonic() + self._interval

    def _write(self, checkpoint: Checkpoint) -> None:
        """Write, commit the manifest, then delete, so that a kill at any point leaves a run that loads."""
        if not self._directory.contains_run:
            self._directory.write_manifest(self._manifest)
        checkpoint = checkpoint._replace(metadata=checkpoint.metadata | {"id": self._manifest["id"]})
        self._retained = [*self._retained[-1:], self._directory.write_checkpoint(checkpoint)]
        if self._replaced and not checkpoint.metadata["finished"]:
            self._directory.write_replacement(self._manifest, self._replaced)  # a resume may change it
        elif not self._has_manifest:
            self._directory.write_manifest(self._manifest)
            if self._replaced:
                self._directory.remove_file("report.html")
            self._has_manifest, self._replaced = True, []
        self._directory.keep_only([*self._retained, *self._replaced])


def _import_orbax() -> None:
    with silence_orbax():
        pass
