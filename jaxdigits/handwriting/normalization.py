"""Normalizing a detected glyph to the size, stroke width, centering and intensities of the training images."""

import numpy as np
from PIL import Image
from scipy import ndimage

from jaxdigits.handwriting.stroke_statistics import estimate_stroke_width
from jaxdigits.preprocessing.input_spec import StrokeStatistics

_WORKING_SIZE = 80  # the longer side of the glyph, in pixels, while its stroke width is adjusted
_STROKE_WIDTH_FACTOR = 0.8  # dilating thin strokes to the full training width would close small loops


def render_glyph(ink: np.ndarray, statistics: StrokeStatistics, height: int, width: int) -> np.ndarray:
    """Render `ink` as (height, width) intensities from 0 to 1, centered on its center of mass."""
    strokes = _adjust_stroke_width(_resize_ink(ink, _WORKING_SIZE), _STROKE_WIDTH_FACTOR * statistics.stroke_width)
    glyph = _resize_ink(strokes, round(statistics.extent * min(height, width)))
    glyph = np.clip(glyph / max(glyph.max(), 1e-6), 0, 1)
    shape = np.array([height, width])
    top, left = np.clip(np.rint(shape / 2 - ndimage.center_of_mass(glyph)), 0, shape - glyph.shape).astype(int)
    image = np.zeros((height, width), np.float32)
    image[top : top + glyph.shape[0], left : left + glyph.shape[1]] = glyph
    return statistics.background + image * (statistics.ink - statistics.background)


def _adjust_stroke_width(ink: np.ndarray, fraction: float) -> np.ndarray:
    """Dilate or erode the strokes towards `fraction` of the longer side. Erosion is limited, to keep thin parts."""
    current_width = float(estimate_stroke_width(ink))
    dilation = (fraction * _WORKING_SIZE - current_width) / (1 - fraction) / 2
    mask = np.pad(ink > 0.4 * ink.max(), max(0, int(dilation)) + 2)
    if dilation > 0:
        strokes = np.clip(dilation + 1 - ndimage.distance_transform_edt(~mask), 0, 1)
    else:
        depth = ndimage.distance_transform_edt(mask)
        max_erosion = ndimage.maximum_filter(depth, int(current_width) | 1) - 0.6 * fraction * _WORKING_SIZE
        strokes = np.clip(depth - np.clip(max_erosion, 0, -dilation), 0, 1)
    return strokes[ndimage.find_objects((strokes > 0).view(np.int8))[0]]


def _resize_ink(ink: np.ndarray, longer_side: int) -> np.ndarray:
    height, width = (max(1, round(length * longer_side / max(ink.shape))) for length in ink.shape)
    method = Image.Resampling.BICUBIC if longer_side > max(ink.shape) else Image.Resampling.HAMMING
    return np.clip(np.asarray(Image.fromarray(ink.astype(np.float32)).resize((width, height), method)), 0, 1)
