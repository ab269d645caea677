"""The one-dimensional device mesh for data parallelism, and transfers between it and the host."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

BATCH_AXIS = "data"
REPLICATED = PartitionSpec()
BATCH_SHARDED = PartitionSpec(BATCH_AXIS)
STEP_BATCH_SHARDED = PartitionSpec(None, BATCH_AXIS)  # for arrays of shape (steps, examples, ...)


class BatchSharding(NamedTuple):
    """How a training batch is divided between devices. By default, one device has all of it."""

    axis_name: str | None = None
    example_weights: ArrayLike = 1.0
    """The weight of each local example in a mean: 0 for padding, and 1 on average over the global batch."""
    remote_example_count: int = 0
    """The number of examples on other devices, or 0 if a backend must not all-gather them."""

    def get_example_indices(self, local_count: int) -> Array:
        """Return the index in the global batch of each local example."""
        return (lax.axis_index(self.axis_name) * local_count if self.axis_name else 0) + jnp.arange(local_count)


def make_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), (BATCH_AXIS,), axis_types=(AxisType.Auto,))


def get_platform(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def put_on_mesh(tree: Any, mesh: Mesh, spec: PartitionSpec = REPLICATED) -> Any:
    """Transfer NumPy arrays, which every host must pass with equal values, to `mesh`."""
    sharding = NamedSharding(mesh, spec)
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda x: jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__), tree)


def gather_to_mesh(values: np.ndarray, indices: np.ndarray, mesh: Mesh, spec: PartitionSpec) -> Array:
    """Transfer `values[indices]`, with each example flattened. A host reads only the examples of its own shards."""

    def read_shard(shard: Any) -> np.ndarray:
        local_indices = indices[shard[: indices.ndim]]
        return np.asarray(values)[local_indices].reshape(get_flat_shape(values, local_indices.shape))

    return jax.make_array_from_callback(get_flat_shape(values, indices.shape), NamedSharding(mesh, spec), read_shard)


def get_flat_shape(values: np.ndarray, batch_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the on-device shape of a batch of `values`. Images are flat, since a TPU pads short trailing axes."""
    return batch_shape if values.ndim == 1 else (*batch_shape, math.prod(values.shape[1:]))


def copy_to_host(tree: Any) -> Any:
    """Copy replicated arrays to NumPy. A view would change when its buffer is donated."""
    return jax.tree.map(np.array, tree)


def make_abstract_arrays(tree: Any, mesh: Mesh, spec: PartitionSpec = REPLICATED) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), tree)
