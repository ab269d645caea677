"""Measuring the stroke statistics of training images, and detecting inputs that are dark ink on light paper."""

from dataclasses import replace

import numpy as np

from jaxdigits.data.chunking import iter_chunks
from jaxdigits.data.split import Split
from jaxdigits.errors import UserError, format_list, log
from jaxdigits.preprocessing.input_spec import MAX_BLACK_INTENSITY, InputSpec, StrokeStatistics

_SAMPLE_ELEMENTS = 2**18
_MIN_IMAGE_SIZE = 8
_MIN_PAPER_INTENSITY = 0.18
_MAX_OUTLIER_FRACTION = 0.02  # `is_paper_image` has a few false positives on large sets such as Fashion-MNIST


def add_stroke_statistics(spec: InputSpec, x: np.ndarray) -> InputSpec:
    """Return `spec` with the stroke statistics of the training inputs `x`, if they are images."""
    return replace(spec, framing=measure_strokes(x, *spec.intensity_range)) if x.ndim == 4 else spec


def reject_paper_images(split: Split, x: np.ndarray, spec: InputSpec) -> None:
    """Reject dark-on-light inputs `x` for a light-on-black model, which would misclassify them with high confidence."""
    if not (spec.framing and spec.framing.light_on_black):
        return
    is_paper = is_paper_image(x, *spec.intensity_range)
    ids = format_example_ids(split, is_paper, 3)
    if is_paper.mean() >= _MAX_OUTLIER_FRACTION:
        actual = f"{split.source} shows dark ink on light paper: {ids}"
        hint = "To convert the images to the training format, predict or evaluate with handwriting=True (--handwriting)"
        raise UserError(f"The model was trained on light strokes on black, but {actual}. {hint}.")
    if is_paper.any():
        log.warning("If these are dark ink on light paper, they need handwriting=True (--handwriting): %s.", ids)


def format_example_ids(split: Split, mask: np.ndarray, max_count: int) -> str:
    """List the ids, or else the row numbers, of the first `max_count` examples that `mask` selects."""
    ids = [f"row {index + 1}" if split.ids is None else str(split.ids[index]) for index in np.flatnonzero(mask)]
    return format_list(ids, max_count)


def measure_strokes(x: np.ndarray, black: float, white: float) -> StrokeStatistics:
    """Estimate the stroke statistics from an evenly spaced sample of the (N, H, W, C) images `x`."""
    if min(x.shape[1:3]) < _MIN_IMAGE_SIZE or white <= black:
        return StrokeStatistics(strokes=False)
    sample_count = min(len(x), max(16, _SAMPLE_ELEMENTS // x[0].size))
    gray = _normalize_intensity(x[np.linspace(0, len(x) - 1, sample_count).astype(int)], black, white)
    background = float(np.median(get_border_pixels(gray)))
    deviation = np.abs(gray - background)
    contrast = np.maximum(deviation.max(axis=(1, 2), keepdims=True), 1e-6)
    is_ink, is_foreground = deviation > contrast / 2, deviation > contrast / 5
    box_sizes = np.maximum(_measure_extent(is_foreground.any(axis=1)), _measure_extent(is_foreground.any(axis=2)))
    stroke_width = float(np.median(estimate_stroke_width(deviation / contrast * is_foreground) / box_sizes))
    empty_border_fraction = np.mean(get_border_pixels(is_foreground).mean(axis=1) < 0.3)
    if empty_border_fraction < 0.9 or not 0 < np.median(is_foreground.mean(axis=(1, 2))) < 0.35 or stroke_width > 0.22:
        return StrokeStatistics(strokes=False)
    ink = background + np.copysign(np.median(contrast), (gray - background)[is_ink].mean())
    values = background, ink, np.median(box_sizes) / min(x.shape[1:3]), stroke_width
    return StrokeStatistics(True, *(round(float(value), 3) for value in values))


def estimate_stroke_width(ink: np.ndarray) -> np.ndarray:
    """Return 2 * area / perimeter, in pixels, for (..., H, W) ink coverage from 0 to 1."""
    padded = np.pad(ink.astype(np.float32), [(0, 0)] * (ink.ndim - 2) + [(1, 1), (1, 1)])
    diagonal, antidiagonal = padded[..., 1:, 1:] - padded[..., :-1, :-1], padded[..., 1:, :-1] - padded[..., :-1, 1:]
    perimeter = np.sqrt((diagonal**2 + antidiagonal**2) / 2).sum(axis=(-2, -1))
    return 2 * padded.sum(axis=(-2, -1)) / np.maximum(perimeter, 1e-6)


def are_straight_lines(x: np.ndarray) -> bool:
    """Return whether the median of the (N, H, W, C) light-on-black images is one straight stroke, like MNIST's 1."""
    ink = x.mean(axis=3, dtype=np.float32).reshape(len(x), -1) - x.min()
    coordinates = np.indices(x.shape[1:3]).reshape(2, -1)
    variances = np.linalg.eigvalsh([np.cov(coordinates, aweights=weights.clip(1e-6)) for weights in ink])
    return bool(np.median(variances[:, 0] / variances[:, 1]) < 0.1)


def is_paper_image(x: np.ndarray, black: float, white: float) -> np.ndarray:
    """Return an (N,) mask of the (N, H, W, C) images that have a smooth, light background and no lighter strokes."""
    return np.concatenate([_detect_paper(chunk, black, white) for chunk in iter_chunks(x)])


def _detect_paper(x: np.ndarray, black: float, white: float) -> np.ndarray:
    corners = _normalize_intensity(x[:, [0, 0, -1, -1], [0, -1, 0, -1]], black, white)
    is_paper = (corners > MAX_BLACK_INTENSITY).sum(axis=1) >= 3  # a cheap filter that excludes most images
    if is_paper.any():
        gray = _normalize_intensity(x[is_paper], black, white)
        low, median, upper_quartile, high = np.quantile(gray, [0, 0.5, 0.75, 1], axis=(1, 2))
        is_smooth = np.quantile(np.abs(np.diff(gray, axis=2)), 0.3, axis=(1, 2)) < 0.04
        has_light_strokes = (high - median > np.maximum(0.2, 2 * (median - low))) & (high - upper_quartile > 0.1)
        is_paper[is_paper] = (median > _MIN_PAPER_INTENSITY) & is_smooth & ~has_light_strokes
    return is_paper


def get_border_pixels(images: np.ndarray) -> np.ndarray:
    """Return the (..., 2H + 2W) outermost pixels of (..., H, W) `images`."""
    return np.concatenate([images[..., 0, :], images[..., -1, :], images[..., 0], images[..., -1]], axis=-1)


def _normalize_intensity(x: np.ndarray, black: float, white: float) -> np.ndarray:
    return (x.mean(axis=-1, dtype=np.float32) - black) / (white - black)


def _measure_extent(mask: np.ndarray) -> np.ndarray:
    """Return the length from the first to the last True in each row of `mask`."""
    return mask.shape[1] - mask.argmax(axis=1) - mask[:, ::-1].argmax(axis=1)
