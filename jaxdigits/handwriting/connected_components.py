"""Connected component analysis, which separates a character from noise and from fragments of adjacent characters."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from jaxdigits.handwriting.stroke_statistics import estimate_stroke_width

Box = tuple[slice, ...]  # rows, columns

EIGHT_CONNECTIVITY = np.ones((3, 3), bool)
_MIN_CONTRAST, _LOW_CONTRAST = 0.07, 0.25
_MIN_GLYPH_SIZE = 8  # pixels
_MAX_COMPONENT_COUNT = 40


class Glyph(NamedTuple):
    ink: np.ndarray
    """The ink coverage from 0 to 1, cropped to `box`."""
    box: Box
    is_unique: bool
    """False if the image has another plausible character."""


class _Component(NamedTuple):
    label: int
    box: Box
    size: int  # the longer side of `box`
    score: float
    touches_border: bool


def get_box_shape(box: Box) -> list[int]:
    return [span.stop - span.start for span in box]


def expand_box(box: Box, margin: int, shape: tuple[int, ...]) -> Box:
    """Add `margin` to each side of `box`, clipped to an image of `shape`."""
    spans = zip(box, shape, strict=True)
    return tuple(slice(max(0, span.start - margin), min(length, span.stop + margin)) for span, length in spans)


def count_touched_borders(box: Box, shape: tuple[int, ...]) -> int:
    return sum((span.start == 0) + (span.stop == length) for span, length in zip(box, shape, strict=True))


def find_glyph(darkness: np.ndarray, noise: float) -> Glyph | None:
    """Return the most prominent group of strokes in `darkness`, whose background has standard deviation `noise`."""
    threshold = max(0.5 * _MIN_CONTRAST, 2.5 * noise)
    smoothed = ndimage.uniform_filter(darkness, 3)
    labels, components = _find_components(darkness, (darkness > threshold) & (smoothed > 0.5 * threshold))
    if not components:
        return None
    values = darkness[components[0].box][labels[components[0].box] == components[0].label]
    contrast = float(np.quantile(values[values > 0.4 * np.quantile(values, 0.99)], 0.75))
    if contrast < max(_MIN_CONTRAST, 5 * noise):
        return None
    if 0.3 * contrast > threshold:
        labels, components = _find_components(darkness, darkness > 0.3 * contrast)
    if not components:
        return None
    group, box = _group_components(labels, components)
    mask = ndimage.maximum_filter(np.isin(labels[box], [component.label for component in group]), 3)
    ink = _normalize_contrast(darkness[box], contrast) * mask
    size = max(ink.shape)
    if size < max(_MIN_GLYPH_SIZE, 2.7 * estimate_stroke_width(ink)) or _is_texture(darkness, box, ink, contrast):
        return None
    others = [other for other in components if other not in group and not other.touches_border]
    is_unique = not any(0.6 < other.size / size < 1.4 and other.score > 0.3 * group[0].score for other in others)
    return Glyph(ink, box, is_unique)


def _find_components(darkness: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, list[_Component]]:
    """Label `mask`, and sort its components by a score that favors long, dark and central ones."""
    labels, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
    energy = np.bincount(labels[mask], darkness[mask] ** 2, minlength=1)
    boxes, components = ndimage.find_objects(labels), []
    for index in np.argsort(-energy[1:])[:_MAX_COMPONENT_COUNT]:
        box = boxes[index]
        offset = max(abs((span.start + span.stop) / size - 1) for span, size in zip(box, mask.shape, strict=True))
        touches_border = count_touched_borders(box, mask.shape) > 0
        height, width = get_box_shape(box)
        length = min(height + width / 4, 2 * height)  # penalizes horizontal lines
        score = np.sqrt(energy[index + 1] * length) * darkness[box].max() * (1.1 - offset)
        if touches_border:
            score *= 0.5 if offset <= 0.8 else 0
        components.append(_Component(index + 1, box, max(height, width), score, touches_border))
    components.sort(key=lambda component: -component.score)
    return labels, components if components and components[0].score else []


def _group_components(labels: np.ndarray, components: list[_Component]) -> tuple[list[_Component], Box]:
    """Merge the first component with the other parts of its character, such as the detached bar of a 5."""
    group, box, others = components[:1], components[0].box, components[1:]
    while others:
        max_size = 1.4 * max(get_box_shape(box))
        nearby = [other for other in others if max(get_box_shape(_merge_boxes(box, other.box))) < max_size + other.size]
        if not nearby:
            break
        local_labels = labels[_merge_boxes(box, *(other.box for other in nearby))]
        distance = ndimage.distance_transform_edt(~np.isin(local_labels, [member.label for member in group]))
        merged = [other for other in nearby if _should_merge(other, distance[local_labels == other.label].min(), box)]
        if not merged:
            break
        group, box = group + merged, _merge_boxes(box, *(other.box for other in merged))
        others = [other for other in others if other not in merged]
    return group, box


def _should_merge(component: _Component, gap: float, box: Box) -> bool:
    """Return whether `component`, `gap` pixels from the group in `box`, is part of the same character."""
    size = max(get_box_shape(box))
    merged_height, merged_width = get_box_shape(_merge_boxes(box, component.box))
    is_too_wide = merged_width > max(1.25 * merged_height, get_box_shape(box)[1])
    offsets = [abs(a.start + a.stop - b.start - b.stop) for a, b in zip(component.box, box, strict=True)]
    is_off_center = any(np.greater(offsets, np.add(get_box_shape(box), 0.4 * size)))
    is_long_line = component.size > 1.15 * size and component.size > 6 * min(get_box_shape(component.box))
    if is_too_wide or is_long_line or (component.touches_border and is_off_center):
        return gap < max(2.5, 0.08 * size)
    return gap < max(2.5, min(0.4 * size, 1.2 * component.size)) and (component.size > 0.15 * size or gap < 0.1 * size)


def _is_texture(darkness: np.ndarray, box: Box, ink: np.ndarray, contrast: float) -> bool:
    """Detect noise and paper grain: low-contrast ink that reaches the border, is fragmented, or recurs nearby."""
    if contrast >= _LOW_CONTRAST:
        return False
    if contrast < 2 * _MIN_CONTRAST and count_touched_borders(expand_box(box, 2, darkness.shape), darkness.shape):
        return True
    if ndimage.label(ink > 0.75)[1] + ndimage.label(ink < 0.5)[1] > 30:
        return True
    residual = darkness.copy()
    residual[box] *= ink == 0
    return bool(np.quantile(residual[expand_box(box, 6, darkness.shape)], 0.93) > 0.33 * contrast)


def _merge_boxes(*boxes: Box) -> Box:
    axes = zip(*boxes, strict=True)
    return tuple(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes)


def _normalize_contrast(darkness: np.ndarray, contrast: float) -> np.ndarray:
    """Scale `darkness` to ink coverage from 0 to 1 by its local maximum, which compensates for pen pressure."""
    local_max = np.clip(ndimage.maximum_filter(darkness, max(3, max(darkness.shape) // 10)), 0.5 * contrast, contrast)
    return np.clip((darkness / local_max - 0.25) / 0.5, 0, 1)
