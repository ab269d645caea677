"""The HWNC layout, and its view as a matrix with a row of examples x channels for each pixel.

XLA's CPU loops reach memory bandwidth only when their innermost axis is long and contiguous, so per-channel operands
are broadcast to the length of a row beforehand.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def to_hwnc(x: Array) -> Array:
    return jnp.moveaxis(x, 0, -2)


def to_nhwc(x: Array) -> Array:
    return jnp.moveaxis(x, -2, 0)


def to_rows(x: Array) -> Array:
    return x.reshape(-1, math.prod(x.shape[-2:]))


def gather_rows(rows: Array, indices: np.ndarray) -> Array:
    """Return `rows[indices.ravel()]` for static `indices`, as a gather that XLA fuses into its consumer."""
    numbers = lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(rows, indices.reshape(-1, 1).astype("i4"), numbers, (1, rows.shape[1]), mode="promise_in_bounds")


def apply_elementwise(function: Callable[..., Array], x: Array, *operands: Array) -> Array:
    """Compute `function(x, *operands)` for operands that broadcast to (N, C). `function` gets the pixel axis first."""
    if x.ndim == 2:
        return function(x[None], *operands)[0]
    row_operands = [lax.optimization_barrier(jnp.broadcast_to(operand, x.shape[-2:]).ravel()) for operand in operands]
    return function(to_rows(x), *row_operands).reshape(x.shape)


def compute_moments(x: Array) -> Array:
    """Return the mean and the mean square over pixels, as (2, N, C)."""
    if x.ndim == 2:
        return jnp.stack([x, x * x])
    rows = to_rows(x)
    sums = lax.optimization_barrier((rows.sum(0), (rows * rows).sum(0)))
    return jnp.stack(sums).reshape(2, *x.shape[-2:]) / len(rows)
