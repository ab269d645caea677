"""Background removal: cropping to the sheet, and correcting for paper color and uneven illumination.

Intensity images are (H, W) float32 arrays from 0 to 255, in which the ink is darker than the background.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

from jaxdigits.handwriting.stroke_statistics import get_border_pixels

_THUMBNAIL_SIZE = 96
_MIN_UNCROPPED_SIZE = 150  # pixels; a smaller image is assumed to be cropped already
_MIN_WINDOW_SIZE = 5


def compute_intensity(image: Image.Image, invert: bool) -> np.ndarray:
    """Average the luminance and the darkest channel, in which yellow ink has contrast too."""
    bands = [np.asarray(band) for band in (image.convert("L"), *image.split())]
    if invert:
        bands = [255 - band for band in bands]
    return (bands[0].astype(np.float32) + np.minimum.reduce(bands[1:])) / 2


def crop_to_sheet(image: Image.Image) -> Image.Image:
    """Crop `image` to an axis-aligned box inside the sheet or board that it shows, if there is one."""
    if min(image.size) < _MIN_UNCROPPED_SIZE:
        return image
    sheet = _segment_sheet(ndimage.median_filter(_make_thumbnail(image, _THUMBNAIL_SIZE), 3))
    if sheet is None:
        return image
    (rows, columns), *_ = ndimage.find_objects(sheet.view(np.int8))
    box = np.array([columns.start, rows.start, columns.stop, rows.stop])
    while not (inside := sheet[box[1] : box[3], box[0] : box[2]]).all():
        worst_side = np.argmin([side.mean() for side in (inside[:, 0], inside[0], inside[:, -1], inside[-1])])
        box[worst_side] += 1 if worst_side < 2 else -1
    if inside.size < 0.55 * sheet.sum():
        return image
    return image.crop(tuple(box * np.tile(np.divide(image.size, sheet.shape[::-1]), 2)))


def has_light_ink(image: Image.Image) -> bool:
    """Return whether the foreground is lighter than the background, like chalk on a board."""
    gray = np.asarray(image.convert("L"), np.float32)
    border = get_border_pixels(gray)
    global_background = np.median(border)
    if global_background > 200 or np.mean(border > (gray.min() + gray.max()) / 2) > 0.3:
        return False
    medians = ndimage.median_filter(_make_thumbnail(image, 16), 7, mode="nearest")
    local_background = Image.fromarray(medians).resize(image.size, Image.Resampling.BILINEAR)
    # Uneven illumination biases the global estimate and thick strokes the local one, so ink must differ from both.
    lighter = gray - np.maximum(local_background, global_background)
    darker = np.minimum(local_background, global_background) - gray
    # A shadow edge biases both estimates, but has a weaker band-pass response than a thin stroke.
    band_pass = ndimage.uniform_filter(gray, 2) - ndimage.uniform_filter(gray, 8)
    light_score = _compute_robust_max(lighter) + 2 * _compute_robust_max(band_pass)
    return light_score > 1.25 * (_compute_robust_max(darker) + 2 * _compute_robust_max(-band_pass))


def compute_darkness(intensity: np.ndarray) -> np.ndarray:
    """Return the (H, W) relative contrast, from 0 to 1, against a background estimated by morphological closing."""
    smoothed = ndimage.uniform_filter(intensity, 2)
    window = max(_MIN_WINDOW_SIZE, int(0.4 * max(intensity.shape)))
    coarsest = _apply_closing(smoothed, window, pad_edges=False)
    # A dark region at the border is a shadow if the illumination is uneven, and otherwise a stroke of a tight crop.
    is_uneven = min(intensity.shape) > window and coarsest.min() < 0.85 * coarsest.max()
    if is_uneven:
        coarsest = _apply_closing(smoothed, window, pad_edges=True)
    # A smaller window removes more shadows. It is too small once stroke edges appear in the background estimate.
    edge_threshold = max(0.4 * _compute_robust_max(_compute_gradient_magnitude(coarsest - smoothed)), 2)
    background = finer = coarsest
    while (window := window // 2) >= _MIN_WINDOW_SIZE:
        background, finer = finer, _apply_closing(smoothed, window, pad_edges=is_uneven)
        if np.count_nonzero(_compute_gradient_magnitude(coarsest - finer) > edge_threshold) > window:
            break
    else:
        background = (background + finer) / 2
    contrast = np.minimum(background - intensity, 2 * (background - smoothed))
    return np.clip(contrast / np.maximum(background, max(0.6 * background.max(), 60)), 0, 1)


def _apply_closing(intensity: np.ndarray, window: int, pad_edges: bool) -> np.ndarray:
    """Fill dark regions narrower than `window`. `pad_edges` preserves those that touch the border."""
    if not pad_edges:
        return ndimage.grey_closing(intensity, window | 1)
    radius = window // 2
    return ndimage.grey_closing(np.pad(intensity, radius, "edge"), window | 1)[radius:-radius, radius:-radius]


def _compute_gradient_magnitude(values: np.ndarray) -> np.ndarray:
    origin = values[:-1, :-1]
    return np.maximum(np.abs(values[1:, :-1] - origin), np.abs(values[:-1, 1:] - origin))


def _compute_robust_max(values: np.ndarray) -> float:
    """Return the maximum of `values` without its few largest outliers, and at least 0."""
    rank = values.size - min(8, values.size // 16 + 1)
    return max(0.0, float(np.partition(values.ravel(), rank)[rank]))


def _make_thumbnail(image: Image.Image, longer_side: int) -> np.ndarray:
    width, height = (max(2, round(length * longer_side / max(image.size))) for length in image.size)
    return np.asarray(image.convert("L").resize((width, height), Image.Resampling.BOX), np.float32)


def _segment_sheet(gray: np.ndarray) -> np.ndarray | None:
    """Return the mask of a large, smooth, central region whose intensity differs from that of the image border."""
    height, width = gray.shape
    center = np.s_[height // 4 : height - height // 4, width // 4 : width - width // 4]
    is_smooth = ndimage.morphological_gradient(gray, 3) < 4 + 0.18 * gray
    labels, _ = ndimage.label(is_smooth)
    region = is_smooth & (labels == np.bincount(labels[center].ravel(), is_smooth[center].ravel()).argmax())
    sheet = ndimage.binary_fill_holes(region)
    is_outside = ~get_border_pixels(sheet)
    if not (region.any() and is_outside.any()):
        return None
    if not (_is_quadrilateral(sheet) if is_outside.mean() > 0.6 else sheet[center].all()):
        return None
    intensity = np.median(gray[region])
    differs = np.abs(get_border_pixels(gray)[is_outside] - intensity) > 8 + 0.15 * intensity  # unlike the hole of a 0
    is_large = ndimage.distance_transform_edt(np.pad(sheet, 1)).max() > 0.15 * _THUMBNAIL_SIZE
    if is_large and differs.mean() > 0.75 and region.sum() > 0.6 * sheet.sum():
        return ndimage.binary_erosion(sheet, border_value=1)
    return None


def _is_quadrilateral(mask: np.ndarray) -> bool:
    """Return whether the four extreme corners of `mask` enclose about its area, unlike those of a thick 0 or 8."""
    rows, columns = np.nonzero(mask)
    points = columns + 1j * rows
    first, second = (points[axis.argmax()] - points[axis.argmin()] for axis in (rows + columns, rows - columns))
    return bool(0.75 < abs((first.conjugate() * second).imag) / 2 / len(rows) < 1.1)
