"""The `Augment` settings, and the order in which they apply."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxdigits import prng
from jaxdigits.augmentation.pixels import ImageFn, apply_custom, apply_cutout, crop_padded, jitter_colors
from jaxdigits.augmentation.strokes import add_european_strokes, jitter_stroke_width
from jaxdigits.augmentation.warp import warp_images
from jaxdigits.utils.config_types import Config, Fraction, NonNegativeFloat, NonNegativeInt

_CONTROL_POINTS = 5  # of an elastic distortion, along each axis
_ELASTIC_STREAM, _CUTOUT_STREAM, _STROKE_WIDTH_STREAM, _EUROPEAN_STREAM = range(100, 104)
_PADDED_CROP_STREAM, _RESIZED_CROP_STREAM, _COLOR_STREAM, _CUSTOM_STREAM = range(104, 108)
_MAX_ASPECT_CHANGE = 4 / 3  # of a resized crop


@dataclass(frozen=True)
class Augment(Config):
    """Random transformations of training images. Each amount is sampled uniformly within plus or minus its setting.

    Attributes:
        rotation_degrees: Rotation about the center.
        shift: Translation, as a fraction of the image's size.
        shear_degrees: Horizontal shear.
        zoom: The change of scale, sampled separately for the two axes.
        flip_horizontal: Whether to mirror half of the images left to right.
        flip_vertical: Whether to mirror half of the images top to bottom.
        elastic: The displacement of each of 5x5 control points, as a fraction of the image's size.
        cutout: The size of a box that is filled with the image's mean color, as a fraction of the image's size.
        pen: For handwriting, the change of the stroke width on each side, in pixels.
        european: For handwriting, the probability that a 1, 7 or 9 gets a European hook, bar or curled tail.
        crop_padding: Pad each side by this many reflected pixels, and crop the original size at a random offset.
        min_crop_area: Below 1, crop between this fraction and all of the area, and resize it to the image's size.
        color_jitter: The relative change of brightness, contrast and saturation.
        custom: A function `(key, image)` of one float32 (H, W, C) image in the data's own range. It runs on the
            device, after the settings above.
        mixup: The alpha of the Beta distribution of mixup, which blends two examples and their losses.
        cutmix: The alpha of CutMix, which pastes a box from another image. With `mixup`, each gets half the examples.
    """

    rotation_degrees: NonNegativeFloat = 0.0
    shift: Fraction = 0.0
    shear_degrees: Annotated[float, Field(ge=0, lt=90)] = 0.0
    zoom: Fraction = 0.0
    flip_horizontal: bool = False
    flip_vertical: bool = False
    elastic: Fraction = 0.0
    cutout: Fraction = 0.0
    pen: Annotated[float, Field(ge=0, le=1)] = 0.0
    european: Fraction = 0.0
    crop_padding: NonNegativeInt = 0
    min_crop_area: Annotated[float, Field(gt=0, le=1)] = 1.0
    color_jitter: Fraction = 0.0
    custom: ImageFn | None = None
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0

    def __bool__(self) -> bool:
        return self != Augment()

    @property
    def per_image(self) -> "Augment":
        """The settings that calling this object applies: all but `mixup` and `cutmix`, which change the loss too."""
        return replace(self, mixup=0.0, cutmix=0.0)

    @property
    def geometric(self) -> "Augment":
        """The affine transformations and the crops."""
        return replace(self.per_image, elastic=0.0, cutout=0.0, pen=0.0, european=0.0, color_jitter=0.0, custom=None)

    def __call__(self, images: Array, seeds: Array, digits: Array | None = None) -> Array:
        """Augment (N, H, W, C) `images`, given (N,) uint32 `seeds`. `european` needs the (N,) labels `digits`."""
        if not self.per_image:
            return images
        if self.european and digits is not None:
            images = add_european_strokes(images, prng.fold_in(seeds, _EUROPEAN_STREAM), digits, self.european)
        if self.crop_padding:
            images = crop_padded(images, prng.fold_in(seeds, _PADDED_CROP_STREAM), self.crop_padding)
        if self.elastic or replace(self.geometric, crop_padding=0):
            size = images.shape[1:3]
            displacements = sample_displacements(self.elastic, seeds, *size) if self.elastic else None
            images = warp_images(images, sample_affine_matrices(self, seeds, *size), displacements)
        images = images.astype(jnp.float32)
        if self.pen:
            images = jitter_stroke_width(images, prng.fold_in(seeds, _STROKE_WIDTH_STREAM), self.pen)
        if self.color_jitter:
            images = jitter_colors(images, prng.fold_in(seeds, _COLOR_STREAM), self.color_jitter)
        if self.cutout:
            images = apply_cutout(images, prng.fold_in(seeds, _CUTOUT_STREAM), self.cutout)
        return apply_custom(images, prng.fold_in(seeds, _CUSTOM_STREAM), self.custom) if self.custom else images


def sample_affine_matrices(config: Augment, seeds: Array, height: int, width: int) -> Array:
    """Return (N, 2, 3) matrices that map an output pixel (y, x, 1) to input coordinates."""
    samples = 2 * prng.uniform(seeds, jnp.arange(8)[:, None]) - 1
    angle, shear = samples[0] * math.radians(config.rotation_degrees), samples[1] * math.radians(config.shear_degrees)
    zoom_y = (1 + samples[2] * config.zoom) * jnp.where(config.flip_vertical & (samples[3] < 0), -1, 1)
    zoom_x = (1 + samples[4] * config.zoom) * jnp.where(config.flip_horizontal & (samples[5] < 0), -1, 1)
    # Zoom, then shear, then rotate, about the center.
    yy, yx = zoom_y * jnp.cos(angle + shear), -zoom_x * jnp.sin(angle)
    xy, xx = zoom_y * jnp.sin(angle + shear), zoom_x * jnp.cos(angle)
    center_y, center_x = (height - 1) / 2, (width - 1) / 2
    y = center_y + samples[6] * config.shift * height - yy * center_y - yx * center_x
    x = center_x + samples[7] * config.shift * width - xy * center_y - xx * center_x
    matrices = jnp.stack([yy, yx, y, xy, xx, x], axis=1).reshape(-1, 2, 3)
    if config.min_crop_area == 1:
        return matrices
    scales, offsets = sample_crop_boxes(config.min_crop_area, prng.fold_in(seeds, _RESIZED_CROP_STREAM))
    shifts = offsets * np.float32([height, width]) + (scales - 1) / 2  # pixel i covers i - 0.5 to i + 0.5
    return matrices * scales[..., None] + shifts[..., None] * np.float32([0, 0, 1])


def sample_crop_boxes(min_area: float, seeds: Array) -> tuple[Array, Array]:
    """Return the (N, 2) sizes and offsets of boxes inside the image, as fractions of its height and width."""
    samples = prng.uniform(seeds[:, None], jnp.arange(4))
    areas = min_area + (1 - min_area) * samples[:, :1]
    max_aspect = jnp.minimum(_MAX_ASPECT_CHANGE, 1 / areas)  # at 1 / area, one side spans the image
    sizes = jnp.sqrt(areas * max_aspect ** ((2 * samples[:, 1:2] - 1) * np.float32([1, -1])))
    return sizes, (1 - sizes) * samples[:, 2:]


def sample_displacements(fraction: float, seeds: Array, height: int, width: int) -> Array:
    """Return a smooth (N, 2, H, W) displacement field, in pixels along y and x."""

    def build_interpolation_matrix(size: int) -> np.ndarray:
        distances = abs(np.linspace(0, _CONTROL_POINTS - 1, size)[:, None] - np.arange(_CONTROL_POINTS))
        return np.cos(np.minimum(distances, 1) * np.pi / 2).astype(np.float32) ** 2

    grid_shape = 2, _CONTROL_POINTS, _CONTROL_POINTS
    points = prng.sample_symmetric(prng.fold_in(seeds, _ELASTIC_STREAM)[:, None, None, None], grid_shape)
    points *= fraction * np.float32([height, width])[:, None, None]
    return jnp.einsum("naij,yi,xj->nayx", points, *map(build_interpolation_matrix, (height, width)))
