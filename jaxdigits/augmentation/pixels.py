"""Augmentations of NHWC images that need no interpolation. Each takes (N,) uint32 `seeds`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdigits import prng
from jaxdigits.augmentation.mixing import sample_box_masks
from jaxdigits.errors import UserError

ImageFn = Callable[[Array, Array], Array]
"""Maps a PRNG key and one float32 (H, W, C) image to an image of that shape."""

_LUMA_WEIGHTS = np.float32([0.299, 0.587, 0.114])  # ITU-R BT.601


def crop_padded(images: Array, seeds: Array, padding: int) -> Array:
    """Pad each side by reflection, and crop the original size at a random offset."""
    if padding >= min(images.shape[1:3]):
        raise UserError(f"augment.crop_padding must be less than the image size {images.shape[1:3]}, got {padding}.")
    padded = jnp.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)], "reflect")
    top, left = (prng.fold_in(seeds, jnp.arange(2)[:, None]) % (2 * padding + 1)).astype(jnp.int32)
    return jax.vmap(lambda image, y, x: lax.dynamic_slice(image, (y, x, 0), images.shape[1:]))(padded, top, left)


def jitter_colors(images: Array, seeds: Array, amount: float) -> Array:
    """Scale the brightness, the contrast and, for RGB, the saturation by factors within `1 ± amount`. Nothing clips."""
    brightness, contrast, saturation = 1 + amount * prng.sample_symmetric(seeds, (3, 1))[..., None, None, None]
    is_rgb = images.shape[-1] == 3
    gray = (images * _LUMA_WEIGHTS).sum(-1, keepdims=True) if is_rgb else images
    mean = gray.mean((1, 2, 3), keepdims=True)
    saturated = gray + saturation * (images - gray) if is_rgb else images
    return brightness * (mean + contrast * (saturated - mean))


def apply_cutout(images: Array, seeds: Array, fraction: float) -> Array:
    is_cut = sample_box_masks(seeds, fraction, *images.shape[1:3])
    return jnp.where(is_cut, images.mean((1, 2), keepdims=True), images)


def apply_custom(images: Array, seeds: Array, function: ImageFn) -> Array:
    result = jax.vmap(lambda seed, image: function(jax.random.key(seed), image))(seeds, images)
    if (shape := getattr(result, "shape", None)) != images.shape:
        actual = shape[1:] if shape else type(result).__name__
        raise UserError(f"augment.custom must return an image of shape {images.shape[1:]}, got {actual}.")
    return result.astype(jnp.float32)
