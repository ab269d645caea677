"""Winograd convolution, which needs a quarter to a sixth of the multiplications of direct convolution.

The image is cut into overlapping tiles. The tiles and the kernel are transformed to a basis in which convolution is one
matmul for each basis element, and the results are transformed back. Along one spatial axis, padding, tiling and the
transform together form one sparse matrix, so every pass over the data is a call of `_multiply_sparse`.

A strided convolution is a sum of unstrided ones over its polyphase components. Their bases are concatenated, and the
output transform adds them.
"""

from functools import cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdigits.backends.cpu.layout import gather_rows, to_rows
from jaxdigits.layers.conv import Padding

MAX_KERNEL_SIZE = 7
_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # interpolation points; more would be too inexact in float32
_MAX_STRIDED_TILE_SIZE = 4  # larger tiles save few multiplications, and inflate the transformed kernel


class _Transforms(NamedTuple):
    """The transform of each operand to the Winograd basis, along one spatial axis."""

    inputs: np.ndarray  # (elements, tiles, input pixels)
    kernel: np.ndarray  # (elements, kernel size)
    outputs: np.ndarray  # (elements, tiles, output pixels)


@cache
def _build_transforms(input_size: int, kernel_size: int, stride: int, padding: tuple[int, int]) -> _Transforms:
    """Build the transforms for the tile size that needs the fewest multiplications."""
    outputs = (input_size + sum(padding) - kernel_size) // stride + 1
    phases = [np.arange(first, kernel_size, stride) for first in range(min(stride, kernel_size))]
    max_tile_size = len(_POINTS) + 2 - len(phases[0]) if stride == 1 else _MAX_STRIDED_TILE_SIZE
    tile_sizes = range(1, max_tile_size + 1)
    tile = min(tile_sizes, key=lambda tile: -(-outputs // tile) * (len(phases) * (tile - 1) + kernel_size))

    def tile_basis(basis: np.ndarray, length: int, start: int, step: int) -> np.ndarray:
        covered = start + step * (np.arange(0, outputs, tile)[:, None] + np.arange(basis.shape[1]))
        return np.einsum("ej,tjp->etp", basis, covered[..., None] == np.arange(length)).astype("f4")

    def build_phase(phase: np.ndarray) -> _Transforms:
        to_inputs, to_kernel, to_outputs = _build_cook_toom(tile, len(phase))
        inputs = tile_basis(to_inputs, input_size, phase[0] - padding[0], stride)
        return _Transforms(inputs, to_kernel @ np.eye(kernel_size)[phase], tile_basis(to_outputs, outputs, 0, 1))

    return _Transforms(*map(np.concatenate, zip(*map(build_phase, phases), strict=True)))


def _build_cook_toom(tile: int, kernel_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the Cook-Toom input, kernel and output transforms of one unstrided tile."""
    if kernel_size == 1:
        return np.eye(tile), np.ones((tile, 1)), np.eye(tile)
    element_count = tile + kernel_size - 1

    def build_vandermonde(term_count: int) -> np.ndarray:
        at_infinity = np.eye(term_count)[-1:]
        return np.vstack([np.vander(_POINTS[: element_count - 1], term_count, increasing=True), at_infinity])

    interpolation = np.linalg.inv(build_vandermonde(element_count)).T.round(12)
    balance = np.abs(interpolation).max(axis=1, keepdims=True)
    return interpolation / balance, build_vandermonde(kernel_size) * balance, build_vandermonde(tile)


def _multiply_sparse(rows: Array, matrix: np.ndarray, grid: np.ndarray, order: tuple[int, ...]) -> Array:
    """Apply a sparse `matrix` along the first axis of `grid`, which holds the index of each input row.

    The result's axes, those of `matrix` and then the grid's others, are laid out in `order`.
    """
    term_count = np.count_nonzero(matrix, axis=-1).max()
    sources = np.argsort(matrix == 0, axis=-1, kind="stable")[..., :term_count]
    factors = np.take_along_axis(matrix, sources, axis=-1)
    sources = np.where(factors == 0, sources[..., :1], sources)  # a row with fewer terms rereads what is in cache

    def compute_term(j: int) -> Array:
        index = grid[sources[..., j]]
        factor = np.broadcast_to(factors[..., j].reshape(*matrix.shape[:-1], *[1] * (grid.ndim - 1)), index.shape)
        return lax.mul(gather_rows(rows, index.transpose(order)), factor.transpose(order).reshape(-1, 1))

    return reduce(lax.add, map(compute_term, range(term_count)))


def _make_index_grid(*shape: int) -> np.ndarray:
    return np.arange(np.prod(shape)).reshape(shape)


# Below, e and f index basis elements along y and x, t and u tiles, and h and w pixels. The axis orders keep repeated
# reads of a row close in time.


def _to_tiles(x: Array, along_y: np.ndarray, along_x: np.ndarray) -> Array:
    """Transform HWNC to (basis elements, tiles x N, C)."""
    (e, t, h), (f, _, w) = along_y.shape, along_x.shape
    twe = lax.optimization_barrier(_multiply_sparse(to_rows(x), along_y, _make_index_grid(h, w), (1, 2, 0)))
    by_column = _make_index_grid(t, w, e).transpose(1, 2, 0)
    eftu = lax.optimization_barrier(_multiply_sparse(twe, along_x, by_column, (2, 0, 3, 1)))
    return eftu.reshape(e * f, -1, x.shape[-1])


def _from_tiles(x: Array, along_y: np.ndarray, along_x: np.ndarray) -> Array:
    """Apply the transpose of `_to_tiles`, which sums overlapping tiles."""
    (e, t, h), (f, u, w) = along_y.shape, along_x.shape
    eftu = lax.optimization_barrier(x.reshape(e * f * t * u, -1))
    by_column = _make_index_grid(e, f, t, u).transpose(1, 3, 0, 2).reshape(f * u, e, t)
    etw = lax.optimization_barrier(_multiply_sparse(eftu, along_x.reshape(f * u, w).T, by_column, (1, 2, 0)))
    hw = _multiply_sparse(etw, along_y.reshape(e * t, h).T, _make_index_grid(e * t, w), (0, 1))
    return hw.reshape(h, w, -1, x.shape[-1])


def _transform_operands(
    x: Array, kernel: Array, stride: int, padding: Padding
) -> tuple[_Transforms, _Transforms, Array, Array]:
    along_y, along_x = (_build_transforms(x.shape[axis], kernel.shape[axis], stride, padding[axis]) for axis in (0, 1))
    weights = np.kron(along_y.kernel, along_x.kernel).astype("f4") @ kernel.reshape(-1, kernel[0, 0].size)
    return along_y, along_x, _to_tiles(x, along_y.inputs, along_x.inputs), weights.reshape(-1, *kernel.shape[2:])


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve_winograd(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """Convolve float32 HWNC `x` with an HWIO `kernel`."""
    along_y, along_x, tiles, weights = _transform_operands(x, kernel, stride, padding)
    return _from_tiles(tiles @ weights, along_y.outputs, along_x.outputs)


def _forward(x: Array, kernel: Array, stride: int, padding: Padding) -> tuple[Array, tuple[Array, Array]]:
    # Tiles are twice the size of `x`. XLA reuses them outside a loop, and inside one it is faster to recompute them.
    return convolve_winograd(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: Padding, residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    along_y, along_x, tiles, weights = _transform_operands(*residuals, stride, padding)
    grad_tiles = _to_tiles(gradient, along_y.outputs, along_x.outputs)  # serves both gradients
    grad_x = _from_tiles(jnp.einsum("etf,ecf->etc", grad_tiles, weights), along_y.inputs, along_x.inputs)
    grad_weights = jnp.einsum("etc,etf->ecf", tiles, grad_tiles).reshape(len(tiles), -1)
    return grad_x, (np.kron(along_y.kernel, along_x.kernel).astype("f4").T @ grad_weights).reshape(residuals[1].shape)


convolve_winograd.defvjp(_forward, _backward)
