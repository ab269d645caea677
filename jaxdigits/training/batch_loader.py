"""The input pipeline: the examples of each step, and their transfer to the devices."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdigits.core.data_spec import Examples
from jaxdigits.core.memory import RESIDENT_VARIABLE, get_max_resident_bytes, translate_oom_errors
from jaxdigits.core.train_state import Batch
from jaxdigits.distributed.multihost import all_reduce_max
from jaxdigits.distributed.sharding import STEP_BATCH_SHARDED, gather_to_mesh, get_flat_shape, put_on_mesh

_BUFFER_BYTES = 2**24

_prefetcher = ThreadPoolExecutor(1, "jaxdigits-prefetch")


class BatchBuffer(NamedTuple):
    """On-device data for a range of steps. Streamed data is already in batches, and has no `batch_indices`."""

    data: Batch
    batch_indices: jax.Array | None
    steps: range


def shuffle_into_batches(indices: np.ndarray, batch_size: int, seed: int, pass_index: int) -> np.ndarray:
    """Return one pass over `indices` as (steps, batch_size). The last batch is padded by wrap-around."""
    order = np.random.default_rng([seed, pass_index]).permutation(indices)
    return np.resize(order, (math.ceil(len(indices) / batch_size), batch_size)).astype(np.int32)


class BatchLoader:
    """Keeps data that fits on the device, and streams other data. Each epoch is divided into buffers of equal length.

    Args:
        resident_data: A cache for the on-device data, which loaders of the same examples may share.
    """

    def __init__(
        self,
        examples: Examples,
        batch_size: int,
        seed: int,
        mesh: Mesh,
        steps_per_epoch: int,
        resident_data: dict[str, Batch],
    ) -> None:
        self._examples, self._batch_size, self._mesh = examples, batch_size, mesh
        self._epoch_steps, self._pass_steps = steps_per_epoch, math.ceil(len(examples.indices) / batch_size)
        x, y, _ = examples
        self.is_streaming = bool(all_reduce_max(x.nbytes > get_max_resident_bytes(mesh)))
        bytes_per_step = batch_size * (x[0].nbytes if self.is_streaming else 4)
        self.buffer_steps = min(steps_per_epoch, max(1, _BUFFER_BYTES // bytes_per_step))
        if not (self.is_streaming or resident_data):
            hint = f"To stream the {x.nbytes / 1e6:,.0f} MB of training data instead, set {RESIDENT_VARIABLE}=0."
            with translate_oom_errors(batch_size, hint):
                flat = np.asarray(x).reshape(get_flat_shape(x, x.shape[:1]))
                resident_data["train"] = jax.block_until_ready(put_on_mesh(Batch(flat, y), mesh))
        self._resident_data = resident_data
        self._shuffle = lru_cache(1)(partial(shuffle_into_batches, examples.indices, batch_size, seed))
        self._current: BatchBuffer | None = None
        self._next: Future[BatchBuffer] | None = None

    def get_buffer(self, step: int) -> BatchBuffer:
        """Return the buffer that contains `step`, and prefetch the next."""
        if self._current is None or step not in self._current.steps:
            prefetched = self._next.result() if self._next else None
            self._current = prefetched if prefetched and step in prefetched.steps else self._load_buffer(step)
            if self.is_streaming:
                self._next = _prefetcher.submit(self._load_buffer, self._current.steps.stop)
        return self._current

    def _load_buffer(self, step: int) -> BatchBuffer:
        start = step - step % self._epoch_steps % self.buffer_steps
        steps = range(start, min(start + self.buffer_steps, (step // self._epoch_steps + 1) * self._epoch_steps))
        first_pass, offset = divmod(start, self._pass_steps)
        passes = [self._shuffle(index) for index in range(first_pass, (steps.stop - 1) // self._pass_steps + 1)]
        batches = (np.concatenate(passes) if passes[1:] else passes[0])[offset : offset + len(steps)]
        # A short last buffer keeps the shape. The examples that pad a batch to the device count get weight 0.
        padding = (0, self.buffer_steps - len(steps)), (0, -self._batch_size % self._mesh.size)
        batches = np.pad(batches, padding, "edge")
        if not self.is_streaming:
            return BatchBuffer(
                self._resident_data["train"], put_on_mesh(batches, self._mesh, STEP_BATCH_SHARDED), steps
            )
        data = Batch(
            *(gather_to_mesh(values, batches, self._mesh, STEP_BATCH_SHARDED) for values in self._examples[:2])
        )
        return BatchBuffer(data, None, steps)
