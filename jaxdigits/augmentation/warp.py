"""Bilinear warps of NHWC images. Coordinates outside the image are clamped to its edge."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def warp_images(images: Array, matrices: Array, displacements: Array | None = None) -> Array:
    """Return float32 images whose pixel (y, x) is sampled at `matrices[n] @ (y, x, 1) + displacements[n, :, y, x]`."""
    _, height, width, _ = images.shape
    rows, columns = jnp.arange(height, dtype=jnp.float32)[:, None], jnp.arange(width, dtype=jnp.float32)
    m = materialize_on_cpu(matrices)[..., None, None]
    y, x = (m[:, axis, 0] * rows + m[:, axis, 1] * columns + m[:, axis, 2] for axis in (0, 1))
    if displacements is not None:
        y, x = y + displacements[:, 0], x + displacements[:, 1]
    y, x = jnp.clip(y, 0, height - 1), jnp.clip(x, 0, width - 1)
    on_cpu = partial(sample_by_gather, materialize=lax.optimization_barrier)
    return lax.platform_dependent(images, y, x, cpu=on_cpu, tpu=sample_by_matmul, default=sample_by_gather)


def materialize_on_cpu(x: Array) -> Array:
    """Stop XLA:CPU from recomputing `x` for every pixel of its consumer."""
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def sample_by_gather(images: Array, y: Array, x: Array, materialize: Callable[[Any], Any] = lambda x: x) -> Array:
    count, height, width, channels = images.shape
    pixels = materialize(images).reshape(-1, channels)
    top, left = jnp.floor(y), jnp.floor(x)
    corner = (jnp.arange(count)[:, None, None] * height + top.astype(jnp.int32)) * width + left.astype(jnp.int32)
    corner, weight_y, weight_x = materialize((corner, (y - top)[..., None], (x - left)[..., None]))

    def gather(offset: int) -> Array:
        # A neighbor past the edge is an unrelated pixel, but its weight is zero.
        return jnp.take(pixels, corner + offset, axis=0, mode="clip").astype(jnp.float32)

    upper = gather(0) * (1 - weight_x) + gather(1) * weight_x
    lower = gather(width) * (1 - weight_x) + gather(width + 1) * weight_x
    return upper * (1 - weight_y) + lower * weight_y


def sample_by_matmul(images: Array, y: Array, x: Array) -> Array:
    """Compute `sample_by_gather` with matmuls, since gathers are slow on a TPU."""
    _, height, width, channels = images.shape

    def sample_image(example: tuple[Array, Array, Array]) -> Array:
        image, y, x = example
        weights_y = jax.nn.relu(1 - abs(y[..., None] - jnp.arange(height)))
        weights_x = jax.nn.relu(1 - abs(x[..., None] - jnp.arange(width)))
        rows = jnp.einsum("yxh,hwc->yxcw", weights_y, image.astype(jnp.float32), precision="highest")
        return (rows * weights_x[:, :, None]).sum(-1)

    batch_size = max(1, 2**25 // (height * width * width * channels))  # bounds `rows` at 128 MB
    return lax.map(sample_image, (images, y, x), batch_size=min(batch_size, len(images)))
