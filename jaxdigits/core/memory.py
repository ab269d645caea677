"""Memory budgets and out-of-memory errors.

An accelerator reports a failed allocation at once. A host would swap or be killed, so its needs are checked first.
"""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.sharding import Mesh

from jaxdigits.distributed.sharding import get_platform
from jaxdigits.errors import UserError
from jaxdigits.layers import Shape
from jaxdigits.layers.graph import infer_shapes
from jaxdigits.recipes.config import Recipe
from jaxdigits.utils.resource_limits import require_memory

RESIDENT_VARIABLE = "JAXDIGITS_RESIDENT_MB"
_CPU_RESIDENT_BYTES = 2**29  # over all devices, each of which holds a copy


def get_max_resident_bytes(mesh: Mesh) -> int:
    """Return the size of the largest training set to keep on each device. A larger one is streamed."""
    if megabytes := os.environ.get(RESIDENT_VARIABLE):
        if not megabytes.isdecimal():
            raise UserError(f"{RESIDENT_VARIABLE} must be a whole number of megabytes, got '{megabytes}'.")
        return int(megabytes) * 10**6
    if limit := (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit"):  # a CPU reports none
        return limit // 4
    return _CPU_RESIDENT_BYTES // max(2, len(mesh.local_devices))


def check_batch_memory(recipe: Recipe, input_shape: Shape) -> None:
    """Check a lower bound of one byte for each activation, which needs neither data nor tracing."""
    backbone = recipe.backbone.layers if recipe.backbone else ()
    layers = backbone + recipe.model if isinstance(recipe.model, tuple) else backbone
    size = math.prod(input_shape) + sum(math.prod(node.output_shape) for node in infer_shapes(layers, input_shape))
    batch_size = 1 if recipe.has_fixed_features else recipe.batch_size  # then training batches hold features
    host_bytes = batch_size * size // jax.process_count()
    require_memory(host_bytes, f"A batch of {recipe.name}", _format_hint(recipe.batch_size))


def check_state_memory(shapes: Any) -> None:
    """Check that the host can hold the copy of the training state that a checkpoint needs."""
    size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    require_memory(size, "Holding the weights", "Use narrower layers, more pooling, or a smaller image_size.")


def check_executable_memory(executable: jax.stages.Compiled, mesh: Mesh, batch_size: int) -> None:
    """Check the compiler's figure on a CPU, whose devices share the host's memory."""
    if get_platform(mesh) == "cpu":
        analysis: Any = executable.memory_analysis()
        size = analysis.argument_size_in_bytes + analysis.temp_size_in_bytes
        require_memory(size * len(mesh.local_devices), "One step", _format_hint(batch_size))


@contextmanager
def translate_oom_errors(batch_size: int, hint: str | None = None) -> Iterator[None]:
    """Raise an out-of-memory error as a `UserError` with `hint`, which defaults to lowering `batch_size`."""
    try:
        yield
    except UserError:
        raise
    except (RuntimeError, ValueError, MemoryError) as error:  # JAX raises either of the first two
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error):
            raise UserError(f"The device ran out of memory. {hint or _format_hint(batch_size)}") from error
        raise


def _format_hint(batch_size: int) -> str:
    return f"Lower batch_size (now {batch_size}), or image_size for photos, or use narrower layers."
