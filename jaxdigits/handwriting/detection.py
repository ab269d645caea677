"""Coarse-to-fine detection of one handwritten character in an image."""

import math

import numpy as np
from PIL import Image

from jaxdigits.handwriting.background import compute_darkness, compute_intensity, crop_to_sheet, has_light_ink
from jaxdigits.handwriting.connected_components import Glyph, count_touched_borders, expand_box, find_glyph
from jaxdigits.handwriting.line_removal import is_printed_shape, remove_lines

# Lengths of the longer side, in pixels.
_COARSE_IMAGE_SIZE = 512
_FINE_IMAGE_SIZE = 160
_MIN_COARSE_GLYPH_SIZE = 48  # a smaller glyph is detected again in a full-resolution crop


def detect_glyph(image: Image.Image) -> Glyph | None:
    """Return the character in a grayscale or RGB `image`, or None if the image is blank."""
    image = crop_to_sheet(image)
    coarse_image = _downsample_image(image, _COARSE_IMAGE_SIZE)
    if min(coarse_image.size) < 2:
        return None
    invert = has_light_ink(coarse_image)
    glyph = _segment_glyph(compute_intensity(coarse_image, invert))
    if glyph is None or coarse_image.size == image.size or max(glyph.ink.shape) >= _MIN_COARSE_GLYPH_SIZE:
        return glyph
    scale = image.width / coarse_image.width
    rows, columns = expand_box(glyph.box, max(glyph.ink.shape), (coarse_image.height, coarse_image.width))
    crop = image.crop((columns.start * scale, rows.start * scale, columns.stop * scale, rows.stop * scale))
    refined = _segment_glyph(compute_intensity(_downsample_image(crop, _FINE_IMAGE_SIZE), invert))
    return refined and refined._replace(is_unique=glyph.is_unique and refined.is_unique)


def _segment_glyph(intensity: np.ndarray) -> Glyph | None:
    darkness = compute_darkness(intensity)
    sample = darkness[::2, ::2]
    low, median = np.quantile(sample[sample <= max(0.15, sample.max() / 2, sample.min())], [0.12, 0.45])
    noise = float(median - low)  # about one standard deviation of the background pixels
    with_lines = np.maximum(darkness - median, 0)
    darkness = remove_lines(with_lines, noise)
    glyph, top, left = find_glyph(darkness, noise), 0, 0
    if glyph and is_printed_shape(darkness[glyph.box], 0 < count_touched_borders(glyph.box, darkness.shape) < 3):
        # Lines that do not span the image do span their own bounding box, so remove them within it.
        box = expand_box(glyph.box, -(min(glyph.ink.shape) // 16), darkness.shape)
        with_lines, darkness = with_lines[box], remove_lines(darkness[box], noise)
        glyph, top, left = find_glyph(darkness, noise), box[0].start, box[1].start
        if glyph and is_printed_shape(darkness[glyph.box], is_cropped=True):
            return None
    if glyph is None or glyph.ink.shape[1] > 4 * glyph.ink.shape[0]:
        return None
    is_line_residue = np.sum(glyph.ink * darkness[glyph.box]) < 0.5 * np.sum(glyph.ink * with_lines[glyph.box])
    rows, columns = glyph.box
    box = slice(top + rows.start, top + rows.stop), slice(left + columns.start, left + columns.stop)
    return None if is_line_residue else glyph._replace(box=box)


def _downsample_image(image: Image.Image, max_size: int) -> Image.Image:
    return image.reduce(math.ceil(max(image.size) / max_size)) if max(image.size) > max_size else image
