"""Epoch callbacks, and the built-in one that logs to TensorBoard."""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from jaxdigits.errors import UserError, log
from jaxdigits.runs.run import Run
from jaxdigits.utils.filesystem import PathLike, translate_storage_errors
from jaxdigits.utils.optional_dependencies import import_optional

Callback = Callable[[Run], object]


def validate_callbacks(callback: Callback | Sequence[Callback] | None) -> list[Callback]:
    callbacks: list[Any] = [] if callback is None else [*callback] if isinstance(callback, list | tuple) else [callback]
    if not all(map(callable, callbacks)):
        raise UserError(f"callback must be a function or a list of functions, got callback={callback!r}.")
    return callbacks


@contextmanager
def open_tensorboard(directory: PathLike | None) -> Iterator[Callback]:
    """Yield a callback that writes the epochs which it has not written yet. Only process 0 writes."""
    if directory is not None and re.match(r"\w{2,}:/", os.fspath(directory)):  # pathlib turns gs://x into gs:/x
        raise UserError(f"Cannot log to {directory}: `tensorboard` (--tensorboard) must be a local directory.")
    if directory is None or jax.process_index():
        yield lambda run: None
        return
    import_optional("tensorboardX", "tensorboard")
    with translate_storage_errors(f"write to {directory}"):
        Path(directory).mkdir(parents=True, exist_ok=True)
    with closing(_EventFile(Path(directory))) as event_file:
        yield event_file.write_history


class _EventFile:
    """A TensorBoard event file. A write error stops the logging with a warning, and training continues.

    Writes are synchronous: the thread of `SummaryWriter` dies on a full disk, after which its queue blocks forever.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self._written_epoch_count, self._has_failed = directory, 0, False
        self._writer: Any = None

    def write_history(self, run: Run) -> None:
        rows = run.epoch_log.rows[self._written_epoch_count :]
        if self._has_failed or not rows:
            return
        try:
            self._write_rows(rows)
        except OSError as error:
            self._has_failed = True
            log.warning("TensorBoard logging has stopped: cannot write to %s: %s.", self._directory, error.strerror)
        self._written_epoch_count += len(rows)

    def close(self) -> None:
        if self._writer:
            with suppress(OSError):  # every write was flushed, or its error reported
                self._writer.close()

    def _write_rows(self, rows: Sequence[Mapping[str, float]]) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import RecordWriter
        from tensorboardX.summary import scalar

        def write_event(**fields: Any) -> None:
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

        if self._writer is None:
            file_name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
            self._writer = RecordWriter(str(self._directory / file_name))
            write_event(file_version="brain.Event:2")
            # A session start at step 0 hides the events of earlier processes, so a resumed run shows each epoch once.
            write_event(step=0, session_log=SessionLog(status=SessionLog.START))
        for row in rows:
            for column in row.keys() - {"step"}:
                write_event(step=int(row["step"]), summary=scalar(column, row[column]))
        self._writer.flush()
