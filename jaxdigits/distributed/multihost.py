"""Collectives that keep several processes consistent. With one process, they do not communicate."""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdigits.errors import UserError

_CLUSTER_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
_MAX_TEXT_BYTES = 4096
_SAME_INPUTS_HINT = "Pass the same recipe and the whole data set on every host."


def initialize_cluster() -> None:
    """Call `jax.distributed.initialize`, which detects TPU, Slurm and MPI clusters unless the environment gives one."""
    address, count, index = map(os.environ.get, _CLUSTER_VARIABLES)
    try:
        if address and count and index:
            jax.distributed.initialize(address, int(count), int(index), cluster_detection_method="deactivate")
        else:
            jax.distributed.initialize()
    except (ValueError, RuntimeError, IndexError) as error:
        variables = "JAX_COORDINATOR_ADDRESS=HOST:PORT, JAX_NUM_PROCESSES and JAX_PROCESS_ID"
        hint = f"Outside TPU, Slurm and MPI clusters, set {variables}."
        raise UserError(f"Cannot join a cluster: {str(error).rstrip('.')}. {hint}") from error


def all_reduce_max(value: int) -> int:
    """Return the maximum of `value` over all processes. This is a collective: every process must call it."""
    return value if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(value)).max())


def all_gather_text(text: str) -> list[str]:
    """Return every process's `text`, truncated to `_MAX_TEXT_BYTES`. This is a collective."""
    if jax.process_count() == 1:
        return [text]
    buffer = np.frombuffer(text.encode(errors="replace")[:_MAX_TEXT_BYTES].ljust(_MAX_TEXT_BYTES, b"\0"), np.uint8)
    return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in multihost_utils.process_allgather(buffer)]


@contextmanager
def propagate_errors() -> Iterator[None]:
    """Raise on every process if the block raises on any. This is a collective, and the block must contain none."""
    try:
        yield
    except Exception as error:
        all_gather_text(str(error) or repr(error))
        raise
    for process_index, message in enumerate(all_gather_text("")):
        if message:
            raise UserError(f"Process {process_index} failed: {message}")


def require_same_on_all_hosts(name: str, get_bytes: Callable[[], bytes], hint: str = _SAME_INPUTS_HINT) -> None:
    """Raise if `get_bytes()` differs between processes, which would hang or silently train a wrong model."""
    if jax.process_count() > 1 and np.ptp(multihost_utils.process_allgather(np.uint32(zlib.crc32(get_bytes())))):
        raise UserError(f"The hosts differ in their {name}. {hint}")
