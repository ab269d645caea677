"""A traced array that is stored in the CPU backend's layout, and the conversions to and from it."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxdigits.distributed.sharding import BATCH_AXIS
from jaxdigits.layers import Shape


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """An array of `shape`, transposed by `axes` to (H, W, N, ...) and stored as `rows`, one for each pixel.

    `axes[3:]` is in ascending order.
    """

    rows: Array
    shape: Shape
    axes: tuple[int, ...]
    centering: tuple[Array, ArrayLike] | None = None
    """The operands, if `rows` is the difference between a feature map's rows and one row, as in a normalization."""

    @classmethod
    def from_transposed(cls, x: Array, axes: tuple[int, ...]) -> "FeatureMap":
        """Wrap `x`, which is the array transposed by `axes`."""
        return cls(x.reshape(math.prod(x.shape[:2]), -1), tuple(x.shape[axis] for axis in np.argsort(axes)), axes)

    @property
    def transposed_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def transposed(self) -> Array:
        return self.rows.reshape(self.transposed_shape)

    @property
    def shard_count(self) -> int:
        """The number of devices between which `jit` divides the examples. It is 1 under `shard_map` and `pmap`."""
        mesh = jax.typeof(self.rows).sharding.mesh
        is_sharded = mesh.axis_names == mesh.auto_axes == (BATCH_AXIS,) and self.transposed_shape[2] % mesh.size == 0
        return mesh.size if is_sharded else 1

    @cached_property
    def array(self) -> Array:
        """The array in its traced layout. Without the barriers, XLA fuses the transpose into slow strided loops."""
        transposed = lax.optimization_barrier(self.rows).reshape(self.transposed_shape)
        return lax.optimization_barrier(transposed.transpose(np.argsort(self.axes)))


type Value = FeatureMap | ArrayLike


def to_array(value: Value) -> ArrayLike:
    return value.array if isinstance(value, FeatureMap) else value


def to_feature_map(value: Value, axes: tuple[int, ...]) -> FeatureMap:
    if isinstance(value, FeatureMap) and value.axes == axes:
        return value
    result = FeatureMap.from_transposed(jnp.transpose(lax.optimization_barrier(to_array(value)), axes), axes)
    return FeatureMap(lax.optimization_barrier(result.rows), result.shape, axes)


def broadcast_to_rows(value: Value, shape: Shape, axes: tuple[int, ...]) -> ArrayLike:
    """Return the rows of `value` broadcast to `shape`. A scalar is unchanged, and a 1x1 image becomes one row."""
    value_shape = value.shape if isinstance(value, FeatureMap) else np.shape(value)
    if not value_shape:
        return to_array(value)
    if value_shape == shape:
        return to_feature_map(value, axes).rows
    height, width, *row_shape = (shape[axis] for axis in axes)
    is_stored = isinstance(value, FeatureMap) and value.axes == axes
    transposed = value.transposed if is_stored else jnp.transpose(to_array(value), axes)  # type: ignore[union-attr]
    if transposed.shape[:2] == (1, 1):
        return lax.optimization_barrier(jnp.broadcast_to(transposed[0, 0], row_shape).reshape(1, -1))
    return jnp.broadcast_to(transposed, (height, width, *row_shape)).reshape(height * width, -1)
