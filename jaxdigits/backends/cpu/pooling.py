"""Max pooling of HWNC feature maps, with a backward pass that gathers by the saved argmax."""

import itertools
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdigits.backends.cpu.layout import gather_rows, to_rows
from jaxdigits.layers import Shape


def max_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    if padding:
        rows = jnp.pad(x.reshape(*x.shape[:2], -1), [(p, p) for p in (padding, padding, 0)], constant_values=-np.inf)
        x = rows.reshape(*rows.shape[:2], *x.shape[2:])
    return _max_pool(x, size, stride, x.shape)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _max_pool(x: Array, size: int, stride: int, shape: Shape) -> Array:
    return _forward(x, size, stride, shape)[0]


def _forward(x: Array, size: int, stride: int, shape: Shape) -> tuple[Array, Array]:
    # XLA fuses slices, unlike gathers, into both the maximum and the argmax.
    x = lax.optimization_barrier(to_rows(x)).reshape(*shape[:2], -1)
    extent_y, extent_x = (side - size + 1 for side in shape[:2])
    offsets, strides = itertools.product(range(size), repeat=2), (stride, stride, 1)
    window_values = [lax.slice(x, (i, j, 0), (i + extent_y, j + extent_x, x.shape[2]), strides) for i, j in offsets]
    maximum = reduce(lax.max, window_values)
    argmax = jnp.full(maximum.shape, len(window_values) - 1, np.min_scalar_type(len(window_values)))
    for index in reversed(range(len(window_values) - 1)):
        argmax = jnp.where(window_values[index] == maximum, index, argmax)
    return maximum.reshape(*maximum.shape[:2], *shape[2:]), lax.optimization_barrier(argmax.reshape(-1, x.shape[2]))


def _backward(size: int, stride: int, shape: Shape, argmax: Array, gradient: Array) -> tuple[Array]:
    def gather_from_window(offset: tuple[int, ...]) -> Array:
        """Return each pixel's gradient from the window that is `offset` before the last one to contain it."""
        windows = np.indices(shape[:2]) // stride - np.reshape(offset, (2, 1, 1))
        within = np.indices(shape[:2]) - windows * stride
        is_covered = ((windows >= 0) & (windows < np.reshape(gradient.shape[:2], (2, 1, 1))) & (within < size)).all(0)
        window = np.where(is_covered, windows[0] * gradient.shape[1] + windows[1], 0)
        index = np.where(is_covered, within[0] * size + within[1], size * size).astype(argmax.dtype)
        return jnp.where(gather_rows(argmax, window) == index.reshape(-1, 1), gather_rows(to_rows(gradient), window), 0)

    grad_x = reduce(lax.add, map(gather_from_window, itertools.product(range(-(-size // stride)), repeat=2)))
    return (lax.optimization_barrier(grad_x).reshape(shape),)


_max_pool.defvjp(_forward, _backward)
