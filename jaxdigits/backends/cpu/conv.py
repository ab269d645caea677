"""Convolution of HWNC feature maps with square HWIO kernels."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdigits.backends.cpu.layout import to_hwnc, to_nhwc
from jaxdigits.backends.cpu.winograd import MAX_KERNEL_SIZE, convolve_winograd
from jaxdigits.layers.conv import Padding, convolve

_MIN_WINOGRAD_CHANNELS = 8  # with fewer, the transforms cost more than they save
_MAX_PATCH_SIZE = 100  # with more elements, im2col costs more than its matmul
_BAND_POSITIONS = 12_000


def select_algorithm(kernel_size: int, channel_count: int) -> Literal["xla", "im2col", "pointwise", "winograd"]:
    if kernel_size > MAX_KERNEL_SIZE:
        return "xla"
    if channel_count < _MIN_WINOGRAD_CHANNELS:
        return "im2col"
    return "pointwise" if kernel_size == 1 else "winograd"


def convolve_hwnc(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """Compute `layers.conv.convolve` on an HWNC `x`."""
    algorithms = {
        "xla": _convolve_xla,
        "im2col": _convolve_im2col if kernel[..., 0].size <= _MAX_PATCH_SIZE else _convolve_xla_forward,
        "pointwise": _convolve_pointwise,
        "winograd": convolve_winograd,
    }
    return algorithms[select_algorithm(len(kernel), x.shape[-1])](x, kernel, stride, padding)


def _convolve_xla(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    return to_hwnc(convolve(to_nhwc(x), kernel, stride, padding))


def _convolve_pointwise(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    rows = jnp.pad(x.reshape(*x.shape[:2], -1), (*padding, (0, 0)))
    rows = lax.slice(rows, (0, 0, 0), rows.shape, (stride, stride, 1))
    return (rows.reshape(-1, x.shape[-1]) @ kernel[0, 0]).reshape(*rows.shape[:2], x.shape[2], -1)


@partial(jax.checkpoint, prevent_cse=False, static_argnums=(2, 3))  # a loop over chunks saves `x`, not its patches
def _convolve_im2col(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """Multiply the kernel by shifted copies of the image, in horizontal bands."""
    size, _, _, filters = kernel.shape
    planes = lax.optimization_barrier(jnp.pad(jnp.moveaxis(x, 3, 0), ((0, 0), *padding, (0, 0))))
    height, width = ((side - size) // stride + 1 for side in planes.shape[1:3])
    band_height = _choose_band_height(height, width * x.shape[2])
    extent_y, extent_x = (band_height - 1) * stride + 1, (width - 1) * stride + 1
    bands = [planes[:, top : top + extent_y + size - 1] for top in range(0, height * stride, band_height * stride)]
    stacked = lax.optimization_barrier(jnp.stack(bands))
    rows = [lax.slice_in_dim(stacked, i, i + extent_y, stride, 2) for i in range(size)]
    shifted = [lax.slice_in_dim(row, j, j + extent_x, stride, 3) for row in rows for j in range(size)]
    matrix = kernel.reshape(-1, filters)
    if len(matrix) % 2:  # XLA's matmul is far slower when the contracted dimension is odd
        shifted, matrix = [*shifted, shifted[0][:, :1]], jnp.pad(matrix, ((0, 1), (0, 0)))
    patches = jnp.concatenate(shifted, axis=1).reshape(len(bands), len(matrix), -1)
    if len(bands) == 1:
        return jnp.einsum("kp,kf->pf", patches[0], matrix).reshape(height, width, -1, filters)
    matrices = lax.optimization_barrier(jnp.broadcast_to(matrix, (len(bands), *matrix.shape)))
    return jnp.einsum("bkp,bkf->bpf", patches, matrices).reshape(height, width, -1, filters)


def _choose_band_height(height: int, row_length: int) -> int:
    """The kernel's gradient sums over all positions, and XLA parallelizes several short sums better than a long one."""
    if height * row_length <= 3 * _BAND_POSITIONS:
        return height
    return max(n for n in range(1, height + 1) if height % n == 0 and (n == 1 or n * row_length <= _BAND_POSITIONS))


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve_xla_forward(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """Use XLA's convolution in the forward pass only, since its gradient is slow inside a loop."""
    return _convolve_xla(x, kernel, stride, padding)


def _backward(stride: int, padding: Padding, residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    return jax.vjp(lambda x, kernel: _convolve_im2col(x, kernel, stride, padding), *residuals)[1](gradient)


_convolve_xla_forward.defvjp(lambda x, kernel, *static: (_convolve_xla(x, kernel, *static), (x, kernel)), _backward)
