"""Max pooling that saves its argmax, so that the backward pass is elementwise.

XLA's own gradient needs a zero fill, a second pass over the input and an atomic scatter, which is not deterministic.
"""

import itertools
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdigits.layers import Context, Params, Pool, Shape


class ArgmaxPool(Pool, register=False):
    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        x = jnp.pad(x, [(p, p) for p in (0, self.padding, self.padding, 0)], constant_values=-np.inf)
        return _max_pool(x, self.size, self.stride or self.size, x.shape)


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _max_pool(x: Array, size: int, stride: int, shape: Shape) -> Array:
    return _forward(x, size, stride, shape)[0]


def _forward(x: Array, size: int, stride: int, shape: Shape) -> tuple[Array, Array]:
    count, height, width, channels = shape
    window_values = [
        lax.slice(
            x, (0, i, j, 0), (count, i + height - size + 1, j + width - size + 1, channels), (1, stride, stride, 1)
        )
        for i, j in itertools.product(range(size), repeat=2)
    ]
    # Not by equality with the maximum: XLA may compute a fused operand twice, with different rounding.
    maximum, argmax = window_values[0], jnp.zeros(window_values[0].shape, np.min_scalar_type(len(window_values)))
    for index, values in enumerate(window_values[1:], 1):
        maximum, argmax = lax.max(maximum, values), jnp.where(values > maximum, index, argmax)
    return maximum, argmax


def _backward(size: int, stride: int, shape: Shape, argmax: Array, gradient: Array) -> tuple[Array]:
    count, height, width, channels = gradient.shape

    def spread_block(offset: tuple[int, ...]) -> Array:
        """Return the gradient of the `stride` x `stride` block that lies at `offset` within each window."""
        y, x = np.indices((stride, stride)) + np.reshape(offset, (2, 1, 1))
        index = np.where((y < size) & (x < size), y * size + x, size * size).astype(argmax.dtype)
        blocks = jnp.where(argmax[:, :, None, :, None] == index[:, None, :, None], gradient[:, :, None, :, None], 0)
        blocks = blocks.reshape(count, height * stride, width * stride, channels)
        edges = [
            (low, total - low - actual, 0)
            for low, total, actual in zip((0, *offset, 0), shape, blocks.shape, strict=True)
        ]
        return lax.pad(blocks, np.zeros((), blocks.dtype), edges)

    return (reduce(lax.add, map(spread_block, itertools.product(range(0, size, stride), repeat=2))),)


_max_pool.defvjp(_forward, _backward)
