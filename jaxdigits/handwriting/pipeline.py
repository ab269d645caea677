"""The handwriting pipeline: detects one character per image, and renders it in the format of the training images."""

import numpy as np
from PIL import Image

from jaxdigits.data.array_validation import MAX_CHANNELS, describe_shape
from jaxdigits.data.images import ImageFiles, open_image
from jaxdigits.data.split import Split
from jaxdigits.errors import UserError, log
from jaxdigits.handwriting.detection import detect_glyph
from jaxdigits.handwriting.normalization import render_glyph
from jaxdigits.handwriting.stroke_statistics import format_example_ids
from jaxdigits.preprocessing.input_spec import InputSpec, StrokeStatistics

_MIN_DECODE_SIZE = (1000, 1000)  # keeps a digit on a full page about 40 pixels high
_MIN_ARRAY_WIDTH = 5  # a narrower (N, H, W, 1) array is probably a single (H, W, C) image


def read_handwriting(split: Split, spec: InputSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return the normalized (N, *spec.shape) images of `split`, and an (N,) mask of those that are blank."""
    statistics = spec.framing or StrokeStatistics()
    if len(spec.shape) != 3 or not statistics.strokes:
        expected = "a model trained on strokes on a uniform background, such as MNIST"
        actual = f"this one was trained on {'a table' if len(spec.shape) != 3 else 'other images'}"
        hint = "Remove the option, or train the recipe mnist-robust."
        raise UserError(f"handwriting=True (--handwriting) requires {expected}, but {actual}. {hint}")
    height, width, channels = spec.shape

    def process_image(image: Image.Image) -> tuple[np.ndarray, bool, bool]:
        glyph = detect_glyph(_remove_alpha(image))
        if glyph is None:
            return np.full((height, width), statistics.background, np.float32), True, False
        return render_glyph(glyph.ink, statistics, height, width), False, not glyph.is_unique

    if isinstance(split.x, ImageFiles):
        results = list(split.x.map(lambda path: process_image(open_image(path, _MIN_DECODE_SIZE, keep_alpha=True))))
    else:
        results = [process_image(_convert_to_image(pixels, split.source)) for pixels in split.x]
    intensities, is_blank, is_ambiguous = map(np.array, zip(*results, strict=True))
    if is_blank.any():
        log.warning("Blank, with no ink found: %s.", format_example_ids(split, is_blank, 5))
    if is_ambiguous.any():
        log.warning("Several characters, of which only one is read: %s.", format_example_ids(split, is_ambiguous, 5))
    black, white = spec.intensity_range
    x = np.repeat(black + intensities[..., None] * (white - black), channels, axis=3)
    return np.rint(x).astype(np.uint8) if spec.dtype == "uint8" else x.astype(np.float32), is_blank


def _convert_to_image(pixels: np.ndarray, source: str) -> Image.Image:
    if pixels.ndim != 3 or pixels.shape[1] < _MIN_ARRAY_WIDTH or pixels.shape[2] > MAX_CHANNELS:
        expected, actual = "image files or (N, H, W[, channels]) pixels", f"{source} has {describe_shape(pixels.shape)}"
        raise UserError(f"handwriting=True requires {expected}, but {actual}. For a single image, pass x[None].")
    low, high = pixels.min(), pixels.max()
    if low < 0 or high > 255:
        raise UserError(f"The pixels of {source} range from {low:g} to {high:g}. Expected 0 to 1, or 0 to 255.")
    if pixels.dtype != np.uint8 or high <= 1:
        pixels = np.rint(pixels * (255.0 if high <= 1 else 1.0)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Composite `image` on white, or on black if it has light strokes on a transparent background."""
    if image.mode in ("L", "RGB"):
        return image
    gray, alpha = (np.asarray(band) for band in image.convert("LA").split())
    is_opaque = alpha > alpha.max() // 2
    has_light_strokes = 0 < is_opaque.mean() < 0.5 and np.quantile(gray[is_opaque], 0.002) > 170
    background = Image.new("RGBA", image.size, "black" if has_light_strokes else "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
