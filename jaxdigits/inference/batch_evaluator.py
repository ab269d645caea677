"""Applying a model to any number of examples, in batches of one fixed shape."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdigits import backends
from jaxdigits.core.compilation import get_compiled_steps, start_compiling
from jaxdigits.core.compiled_steps import EvalOutputs
from jaxdigits.core.data_spec import Examples
from jaxdigits.core.learner import Learner
from jaxdigits.core.memory import check_executable_memory
from jaxdigits.core.train_state import Batch, Weights
from jaxdigits.distributed.sharding import (
    BATCH_SHARDED,
    copy_to_host,
    gather_to_mesh,
    get_flat_shape,
    get_platform,
    make_abstract_arrays,
)
from jaxdigits.errors import UserError
from jaxdigits.utils.resource_limits import require_memory

_MAX_CPU_CACHED_BYTES, _MAX_ACCELERATOR_CACHED_BYTES = 2**25, 2**28  # a smaller split stays on the device


class BatchEvaluator:
    """Evaluates each of `examples` exactly once: the last batch is padded, and the padding is dropped.

    The constructor starts compiling, and uses only the shapes of `weights`.
    """

    def __init__(
        self, learner: Learner, mesh: Mesh, weights: Weights, examples: Examples, batch_size: int | None = None
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise UserError(f"batch_size must be at least 1, got {batch_size}.")
        self._mesh, self.examples = mesh, examples
        count, output_dim = len(examples.indices), learner.task.output_dim
        size = 2 * 4 * count * output_dim  # the float32 outputs, in batches and then concatenated
        require_memory(size, f"Evaluating {count:,} rows on {output_dim:,} classes", "Pass fewer rows at a time.")
        batch_size = batch_size or _choose_batch_size(learner.recipe.batch_size, examples, weights)
        self.batch_size = math.ceil(min(batch_size, 1 << (count - 1).bit_length()) / mesh.size) * mesh.size
        is_accelerator = backends.is_accelerator(get_platform(mesh))
        max_bytes = _MAX_ACCELERATOR_CACHED_BYTES if is_accelerator else _MAX_CPU_CACHED_BYTES
        self._is_cached = count * examples.x[0].nbytes <= max_bytes
        self.is_asynchronous = is_accelerator and self._is_cached
        self._batch_cache: dict[int, Batch] = {}
        batch = Batch(*(jax.ShapeDtypeStruct(get_flat_shape(a, (self.batch_size,)), a.dtype) for a in examples[:2]))
        steps = get_compiled_steps(learner, mesh)
        traced = steps.evaluate.trace(
            make_abstract_arrays(weights, mesh), make_abstract_arrays(batch, mesh, BATCH_SHARDED)
        )
        self.compilation = start_compiling(traced, steps)

    def iterate_batches(self, weights: Weights) -> Iterator[EvalOutputs]:
        """Start evaluating with on-device `weights`, and return an iterator over each batch's outputs on the host.

        If `is_asynchronous`, all batches are enqueued at once. Otherwise the device works one batch ahead.
        """
        executable, count = self.compilation.result(), len(self.examples.indices)
        starts = range(0, count, self.batch_size)
        launches = (jax.copy_to_host_async(executable(weights, self._load_batch(start))) for start in starts)
        in_flight = deque(islice(launches, None if self.is_asynchronous else 1))

        def fetch_batch(start: int) -> EvalOutputs:
            in_flight.extend(islice(launches, 1))
            return jax.tree.map(itemgetter(slice(count - start)), copy_to_host(in_flight.popleft()))

        return map(fetch_batch, starts)

    def __call__(self, weights: Weights) -> EvalOutputs:
        check_executable_memory(self.compilation.result(), self._mesh, self.batch_size)
        return concatenate_outputs(self.iterate_batches(weights))

    def _load_batch(self, start: int) -> Batch:
        if start in self._batch_cache:
            return self._batch_cache[start]
        x, y, indices = self.examples
        padded = indices[np.minimum(np.arange(start, start + self.batch_size), len(indices) - 1)]
        batch = Batch(*(gather_to_mesh(values, padded, self._mesh, BATCH_SHARDED) for values in (x, y)))
        if self._is_cached:
            self._batch_cache[start] = batch
        return batch


def concatenate_outputs(batches: Iterable[EvalOutputs]) -> EvalOutputs:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)


def _choose_batch_size(training_batch_size: int, examples: Examples, weights: Weights) -> int:
    """Without gradients, batches can be larger. The result is a power of two, so that executables are reused."""
    input_size = math.prod(examples.x.shape[1:])
    max_width = max([input_size, *(size for leaf in jax.tree.leaves(weights.params) for size in leaf.shape[-1:])])
    size = min(max(8 * training_batch_size, 2**16 // input_size), max(training_batch_size, 2**23 // max_width))
    return 1 << (size.bit_length() - 1)
