"""Removal of printed lines: near-horizontal or near-vertical paths that span the image."""

import numpy as np
from scipy import ndimage

from jaxdigits.handwriting.connected_components import EIGHT_CONNECTIVITY
from jaxdigits.handwriting.stroke_statistics import estimate_stroke_width

_STRIP_WIDTH = 4  # a path moves by at most one row per strip, which is a slope of 14 degrees
_MIN_LINE_DARKNESS = 0.025


def remove_lines(darkness: np.ndarray, noise: float) -> np.ndarray:
    """Subtract printed lines from the (H, W) `darkness`, and restore the strokes that cross them."""
    threshold = max(_MIN_LINE_DARKNESS, 2.5 * noise)
    horizontal, vertical = _trace_lines(darkness), _trace_lines(darkness.T).T
    if max(horizontal.max(), vertical.max()) <= threshold or _are_strokes(darkness, horizontal, vertical):
        return darkness
    horizontal = _estimate_line_darkness(darkness, horizontal, threshold)
    vertical = _estimate_line_darkness(darkness.T, vertical.T, threshold).T
    lines = 1 - (1 - horizontal) * (1 - vertical)
    ink = np.clip((darkness - lines) / np.maximum(1 - lines, 0.3), 0, 1)
    return np.minimum(darkness, np.maximum(_fill_gaps(ink, horizontal), _fill_gaps(ink.T, vertical.T).T))


def is_printed_shape(darkness: np.ndarray, is_cropped: bool) -> bool:
    """Return whether a tightly cropped glyph is a printed box, grid or line, possibly with a digit attached.

    With `is_cropped`, the glyph touches the image border, so a box may be missing one side.
    """
    height, width = darkness.shape
    threshold = 0.3 * darkness.max()
    inset = max(1, min(height, width) // 12)  # a rotated box does not reach the corners of its bounding box
    horizontal_count = _count_lines(_trace_lines(darkness[:, inset:-inset]) > threshold) if width > 16 else 0
    vertical_count = _count_lines(_trace_lines(darkness.T[:, inset:-inset]) > threshold) if height > 16 else 0
    if horizontal_count and width > 2.2 * height:
        return True
    is_box = min(horizontal_count, 2) + min(vertical_count, 2) >= (3 if is_cropped else 4)
    return is_box and estimate_stroke_width(darkness > threshold) < 0.07 * max(height, width)


def _trace_lines(darkness: np.ndarray, padding_value: float = 0) -> np.ndarray:
    """Return for each pixel the bottleneck darkness of the best left-to-right path through it, by dynamic programming.

    Unlike straight lines, paths follow rotation, perspective and page curl. Above and below the image, they continue
    with the darkness `padding_value`.
    """
    height, width = darkness.shape
    strips = np.maximum.reduceat(darkness, np.arange(0, width, _STRIP_WIDTH), axis=1).T
    bidirectional = np.stack([strips, strips[::-1]], axis=1)
    best = np.full((len(strips), 2, height + 2), padding_value, np.float32)
    best[0, :, 1:-1] = bidirectional[0]
    for previous, current, strip in zip(best, best[1:, :, 1:-1], bidirectional[1:], strict=False):
        np.minimum(strip, np.maximum(np.maximum(previous[:, :-2], previous[:, 2:]), previous[:, 1:-1]), out=current)
    bottleneck = np.minimum(best[:, 0, 1:-1], best[::-1, 1, 1:-1])
    return np.repeat(bottleneck.T, _STRIP_WIDTH, axis=1)[:, :width]


def _estimate_line_darkness(darkness: np.ndarray, lines: np.ndarray, threshold: float) -> np.ndarray:
    """Return an upper bound on the darkness of horizontal `lines`, which their bottleneck values underestimate."""
    if lines.max() <= threshold:
        return np.zeros_like(darkness)
    lines = _trace_lines(darkness, padding_value=lines.max())
    lines = lines * (lines > threshold)
    on_line = (lines > 0.5 * lines.max()) & (darkness >= np.minimum(lines, ndimage.maximum_filter1d(darkness, 3, 0)))
    gain = np.median(darkness[on_line] / lines[on_line])
    return np.minimum(1.05 * np.clip(gain, 1, 2) * lines + 0.5 * threshold * (lines > 0), 1)


def _count_lines(mask: np.ndarray) -> int:
    """Count the horizontal lines in `mask`, as the median number of runs per column."""
    return int(np.median(np.count_nonzero(np.diff(mask.astype(np.int8), axis=0, prepend=0) > 0, axis=0)))


def _are_strokes(darkness: np.ndarray, horizontal: np.ndarray, vertical: np.ndarray) -> bool:
    """Return whether the traced lines are handwriting: in a tight crop, a 1 or the bar of a 7 spans the image too."""
    height, width = darkness.shape
    peak = darkness.max()
    bars, stems = horizontal > 0.4 * peak, vertical > 0.4 * peak
    if height > 3.5 * width and peak > 0.2:
        return True
    stem_count = _count_lines(stems.T)
    if peak < 0.2 or not (bars.any() or stems.any()) or _count_lines(bars) > 3 or stem_count > 2:
        return False
    thickness = estimate_stroke_width(darkness > 0.4 * peak) / max(darkness.shape)
    if horizontal.max() < 0.15 * peak and stem_count == 1 and stems[:, width // 4 : width - width // 4].any():
        return bool(peak > 0.3 and thickness > 0.02)
    labels, _ = ndimage.label(darkness > 0.25 * peak, EIGHT_CONNECTIVITY)
    largest_component = labels == np.bincount(labels[labels > 0]).argmax()
    if largest_component.any(axis=1).mean() < 0.9 or thickness < (0.04 if stems.any() else 0.02):
        return False
    # Printed vertical lines span the height too, but the rest of the character then stays out of the margins.
    margin = max(1, height // 16)
    residual = largest_component & (darkness > 0.5 * peak) & ~ndimage.maximum_filter(bars | stems, 5)
    is_seven = bars[:margin].any() and stem_count == 1 and thickness > 0.05
    return bool(not stems.any() or thickness > 0.09 or residual[:margin].any() or residual[-margin:].any() or is_seven)


def _fill_gaps(ink: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Close the gaps left by removing horizontal `lines`, where there is ink both above and below."""
    if not lines.any():
        return ink
    thickness = np.count_nonzero(lines) / lines.shape[1] / max(1, _count_lines(lines > 0))
    gap = min(int(thickness) + 1, max(7, len(ink) // 8))
    closed = ndimage.grey_closing(ndimage.maximum_filter1d(ink, 3, axis=1), (gap | 1, 1), mode="constant")
    return np.where(lines > 0, closed, ink)
