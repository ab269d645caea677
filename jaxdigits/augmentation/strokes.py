"""Augmentation for handwriting: stroke width jitter, and the strokes that European writers add to their digits.

Images are NHWC. A point is the complex number `column + row * 1j`, so that a rotation is a multiplication.
"""

from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdigits import prng
from jaxdigits.augmentation.warp import materialize_on_cpu

_SAMPLES_PER_FORM = 8


def jitter_stroke_width(images: Array, seeds: Array, pixels: float) -> Array:
    """Dilate or erode light strokes by up to `pixels` on each side, keeping their peak intensity.

    Also sharpen them at random, since a model that is trained only on strokes blurred by a warp misreads sharp ones.
    """
    x = images.astype(jnp.float32)
    growth = (2 * prng.uniform(seeds, 0) - 1)[:, None, None, None] * pixels
    side = jnp.sign(growth)
    padded = jnp.pad(side * x, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
    above_or_below = jnp.maximum(padded[:, :-2, 1:-1], padded[:, 2:, 1:-1])
    beside = jnp.maximum(padded[:, 1:-1, :-2], padded[:, 1:-1, 2:])
    changed = x + growth * (jnp.maximum(jnp.maximum(above_or_below, beside), side * x) - side * x)
    low, high, peak = (values((1, 2, 3), keepdims=True) for values in (x.min, x.max, changed.max))
    sharpness = _interpolate(1, 2, prng.uniform(seeds, 1))[:, None, None, None]
    intensities = (changed - low) / jnp.maximum(peak - low, 1e-6)
    return low + (high - low) * jnp.clip(0.4 + (intensities - 0.4) * sharpness, 0, 1)


def add_european_strokes(images: Array, seeds: Array, digits: Array, probability: float) -> Array:
    """With `probability`, add a hook or a foot to a 1, a bar to a 7 and a curled tail to a 9, then recenter the digit.

    The images must be light strokes on black.
    """
    x = images.astype(jnp.float32)
    peak = x.max((1, 2, 3))
    ink = x.mean(3) / jnp.maximum(peak, 1e-6)[:, None, None]
    selector, *samples = prng.uniform(seeds, jnp.arange(1 + _SAMPLES_PER_FORM)[:, None])
    top, bottom, middle, width = _find_landmarks(ink)
    forms = {
        1: _build_hook_and_foot(top, bottom, samples),
        7: _build_bar(top, bottom, middle, samples),
        9: _build_tail(top, bottom, samples),
    }
    segments = jnp.select([digits == digit for digit in forms], list(forms.values()))
    is_selected = (selector < probability) & jnp.isin(digits, np.array(list(forms)))
    added = _rasterize_segments(materialize_on_cpu(segments), width, ink.shape[1:]) * is_selected[:, None, None]
    shift = _compute_centroid(ink) - _compute_centroid(jnp.maximum(ink, added))
    return _translate_images(jnp.maximum(x, (added * peak[:, None, None])[..., None]), shift)


def _build_hook_and_foot(top: Array, bottom: Array, samples: list[Array]) -> Array:
    """Return the end points of three segments, as (3, 2, N). So do the other two forms."""
    stem = bottom - top
    lean = jnp.angle(stem) - np.pi / 2
    # The hook must diverge from the stem, but stay steeper than the top stroke of a 7.
    angle = _interpolate(jnp.maximum(lean + 0.4, 0.4), jnp.maximum(lean + 0.5, 1.1), samples[0])
    hook = 1j * jnp.exp(1j * angle) * abs(stem) * _interpolate(0.25, 0.95, samples[1]) * (samples[2] < 0.95)
    bend = top + hook / 2 * (1 + 1j * _interpolate(-0.25, 0.05, samples[3]))
    foot_length = abs(stem) * _interpolate(0.2, 0.4, samples[4])
    foot = foot_length * jnp.exp(1j * _interpolate(-0.15, 0.1, samples[5])) * (samples[2] > 0.8)
    return jnp.array([[top, bend], [bend, top + hook], [bottom - foot, bottom + foot]])


def _build_bar(top: Array, bottom: Array, middle: Array, samples: list[Array]) -> Array:
    crossing = middle + (bottom - middle) * _interpolate(-0.2, 0.35, samples[0])
    along = (bottom - top).imag * jnp.exp(1j * _interpolate(-0.3, 0.1, samples[1]))
    left, right = (along * _interpolate(0.14, 0.5, sample) for sample in samples[2:4])
    return jnp.array([[crossing - left, crossing], [crossing, crossing + right], [crossing, crossing]])


def _build_tail(top: Array, bottom: Array, samples: list[Array]) -> Array:
    step = (bottom - top).imag * _interpolate(0.08, 0.2, samples[0]) * jnp.exp(1j * _interpolate(2.4, 3.0, samples[1]))
    rotation = jnp.exp(1j * _interpolate(0.2, 0.65, samples[2]))
    first, second, third = bottom + step, bottom + step * (1 + rotation), bottom + step * (1 + rotation + rotation**2)
    return jnp.array([[bottom, first], [first, second], [second, third]])


def _find_landmarks(ink: Array) -> tuple[Array, Array, Array, Array]:
    """Return the top, bottom and mid-height points of the ink, and the width of its lower stem."""
    rows, columns = (jnp.arange(side, dtype=jnp.float32) for side in ink.shape[1:])
    mass, moment, has_ink = ink.sum(2), (ink * columns).sum(2), ink.max(2) > 0.5
    first, last = jnp.where(has_ink, rows, rows[-1]).min(1), jnp.where(has_ink, rows, 0).max(1)

    def sample_row(row: Array, values: Array) -> Array:
        return (jnp.maximum(1 - abs(rows - row[:, None]), 0) * values).sum(1)

    def locate_point(row: Array) -> Array:
        return sample_row(row, moment) / jnp.maximum(sample_row(row, mass), 1e-6) + 1j * row

    top, bottom, middle = map(locate_point, (first + 0.8, last - 0.8, _interpolate(first, last, 0.55)))
    stem_width = 0.8 * sample_row(_interpolate(first, last, 0.8), mass)
    return top, bottom, middle, jnp.clip(stem_width, len(rows) / 18, len(rows) / 9)


def _rasterize_segments(segments: Array, width: Array, shape: tuple[int, ...]) -> Array:
    rows, columns = np.indices(shape, np.float32)
    squared_distances = []
    for start, end in segments[..., None, None]:
        along_y, along_x, span = rows - start.imag, columns - start.real, end - start
        along = jnp.clip((along_y * span.imag + along_x * span.real) * (1 / (span.real**2 + span.imag**2 + 1e-6)), 0, 1)
        squared_distances.append((along_y - along * span.imag) ** 2 + (along_x - along * span.real) ** 2)
    distance = jnp.sqrt(reduce(jnp.minimum, squared_distances))
    return jnp.clip(width[:, None, None] / 2 + 0.5 - distance, 0, 1)


def _compute_centroid(ink: Array) -> Array:
    """Return the row and column of the center of mass, as (2, N)."""
    moments = [(ink.sum(other) * jnp.arange(ink.shape[axis])).sum(1) for axis, other in ((1, 2), (2, 1))]
    return jnp.stack(moments) / jnp.maximum(ink.sum((1, 2)), 1e-6)


def _translate_images(images: Array, shift: Array) -> Array:
    """Translate by whole pixels, using matmuls, since gathers are slow on a TPU."""
    offsets = [jnp.arange(side)[:, None] - jnp.arange(side) for side in images.shape[1:3]]
    along_y, along_x = ((offsets[axis] == jnp.round(shift[axis])[:, None, None]).astype(jnp.float32) for axis in (0, 1))
    return jnp.einsum("nyh,nhwc,nxw->nyxc", along_y, images, along_x, precision="highest")


def _interpolate(low: Array | float, high: Array | float, fraction: Array | float) -> Array:
    return jnp.asarray(low + (high - low) * fraction)
