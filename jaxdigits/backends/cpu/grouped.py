"""Grouped convolution and average pooling of HWNC feature maps, without XLA's convolution."""

import itertools
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdigits.backends.cpu.conv import convolve_hwnc
from jaxdigits.layers.conv import Padding


def is_depthwise(group_count: int, channel_count: int) -> bool:
    return group_count == channel_count > 1


def convolve_grouped(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """Compute `layers.conv.convolve` on an HWNC `x`, for a kernel of any group count."""
    *_, group_size, filter_count = kernel.shape
    channel_count = x.shape[-1]
    group_count = channel_count // group_size
    if is_depthwise(group_count, channel_count):
        x = jnp.repeat(x, filter_count // channel_count, -1)
        rows = _sum_shifted_products(_merge_rows(x), jnp.tile(kernel[:, :, 0], x.shape[2]), stride, padding)
        return rows.reshape(*rows.shape[:2], *x.shape[2:])
    if group_count > 1:  # a block-diagonal kernel needs one large matmul, where the groups would need many small ones
        is_connected = np.kron(
            np.eye(group_count, dtype=bool), np.ones((group_size, filter_count // group_count), bool)
        )
        kernel = jnp.where(is_connected, jnp.tile(kernel, (group_count, 1)), 0)
    return convolve_hwnc(x, kernel, stride, padding)


def average_pool(x: Array, size: int, stride: int, padding: int) -> Array:
    weights = jnp.full((size, size, 1), 1 / size**2, x.dtype)
    rows = _sum_shifted_products(_merge_rows(x), weights, stride, ((padding, padding),) * 2)
    return rows.reshape(*rows.shape[:2], *x.shape[2:])


def _merge_rows(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _sum_shifted_products(x: Array, weights: Array, stride: int, padding: Padding) -> Array:
    """Cross-correlate (H, W, L) `x` with (size, size, L or 1) `weights`, separately for each index of the last axis."""
    return _forward(x, weights, stride, padding)[0]


def _forward(x: Array, weights: Array, stride: int, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    return _correlate(jnp.pad(x, (*padding, (0, 0))), weights, stride), (x, weights)


def _backward(stride: int, padding: Padding, residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """Pad the gradient once and correlate it with the flipped weights. Autodiff would pad it for every shift."""
    x, weights = residuals
    size, gradient = len(weights), lax.optimization_barrier(gradient)
    edges = [
        (size - 1 - before, side + before - 1 - (count - 1) * stride, stride - 1)
        for side, count, (before, _) in zip(x.shape[:2], gradient.shape[:2], padding, strict=True)
    ]
    grad_x = _correlate(lax.pad(gradient, np.zeros((), gradient.dtype), [*edges, (0, 0, 0)]), weights[::-1, ::-1], 1)
    sums = _compute_weight_gradient(jnp.pad(x, (*padding, (0, 0))), gradient, size, stride)
    return grad_x, sums.reshape(*weights.shape, -1).sum(-1)


_sum_shifted_products.defvjp(_forward, _backward)


def _correlate(padded: Array, weights: Array, stride: int) -> Array:
    padded, weights = lax.optimization_barrier((padded, weights))
    extent_y, extent_x = (side - len(weights) + 1 for side in padded.shape[:2])
    products = (
        lax.slice(padded, (i, j, 0), (i + extent_y, j + extent_x, padded.shape[2]), (stride, stride, 1)) * weights[i, j]
        for i, j in itertools.product(range(len(weights)), repeat=2)
    )
    return lax.optimization_barrier(reduce(lax.add, products))


def _compute_weight_gradient(padded: Array, gradient: Array, size: int, stride: int) -> Array:
    """The sum over the height is elementwise, because XLA would store each product before reducing it."""
    padded = lax.optimization_barrier(padded)
    columns = []
    for j in range(size):
        shifted = lax.slice_in_dim(padded, j, j + padded.shape[1] - size + 1, stride, 1)
        products = (shifted[i * stride : i * stride + size] * gradient[i] for i in range(len(gradient)))
        columns.append(lax.optimization_barrier(reduce(lax.add, products)).sum(1))
    return jnp.stack(columns, 1)
