"""Validation of input arrays. The canonical layouts are (N, H, W, C) images and (N, F) features."""

import math

import numpy as np
from numpy.typing import ArrayLike

from jaxdigits.data.chunking import compute_value_range, convert_array, iter_chunk_slices, iter_chunks
from jaxdigits.errors import UserError

MNIST_IMAGE_SIZE = 28
MAX_CHANNELS = 4


def validate_inputs(values: ArrayLike, source: str, *, infer_images: bool = True) -> np.ndarray:
    """Return `values` in a canonical layout: uint8 for images with 8-bit pixels, else float32.

    With `infer_images`, rows that are flattened square images are reshaped to (N, H, W, 1).
    """
    x = _to_numeric_array(values, source)
    _check_shape(x, source)
    _check_finite(x, source)
    if x.ndim == 2 and infer_images and _contains_flattened_images(x):
        image_size = math.isqrt(x.shape[1])
        x = x.reshape(len(x), image_size, image_size)
    if x.ndim in (1, 3):
        x = x[..., None]
    return convert_array(x, np.uint8 if x.ndim == 4 and fits_uint8(x) else np.float32)


def is_uint8_value(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are integers from 0 to 255."""
    in_range = (values >= 0) & (values <= 255)
    return in_range & (values == np.rint(values)) if values.dtype.kind == "f" else in_range


def is_finite_float32(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are finite after a cast to float32."""
    return np.abs(values) <= np.finfo(np.float32).max


def fits_uint8(x: np.ndarray) -> bool:
    """Return whether `x` can be cast to uint8 without loss."""
    return x.dtype == np.uint8 or all(is_uint8_value(chunk).all() for chunk in iter_chunks(x))


def is_square(count: int) -> bool:
    return count > 1 and math.isqrt(count) ** 2 == count


def describe_shape(shape: tuple[int, ...]) -> str:
    """Format the `shape` of one example for a message: '28x28x1 images' or '2 features'."""
    if len(shape) == 1:
        return f"{shape[0]} feature{'s' * (shape[0] != 1)}"
    return f"{'x'.join(map(str, shape))} images"


def _to_numeric_array(values: ArrayLike, source: str) -> np.ndarray:
    try:
        x = values if isinstance(values, np.memmap) else np.asarray(values)
        if x.dtype.kind in "OV":  # Python numbers, and JAX's bfloat16
            x = x.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"{source} must be numeric, with the same shape for every example: {error}") from error
    if x.dtype.kind not in "buif":
        raise UserError(f"{source} must be real numbers, got dtype {x.dtype}. To read files, use load_data.")
    return x


def _check_shape(x: np.ndarray, source: str) -> None:
    if x.size == 0:
        raise UserError(f"{source} is empty: its shape is {x.shape}.")
    if not 1 <= x.ndim <= 4:
        raise UserError(f"{source} has shape {x.shape}. Expected (N, features), (N, H, W) or (N, H, W, channels).")
    if x.ndim == 4 and x.shape[1] <= MAX_CHANNELS < x.shape[3]:
        raise UserError(f"{source} has the channels-first shape {x.shape}. Pass x.transpose(0, 2, 3, 1) for NHWC.")


def _check_finite(x: np.ndarray, source: str) -> None:
    if x.dtype.kind != "f":
        return
    for chunk_slice in iter_chunk_slices(x.shape):
        if not (is_finite := is_finite_float32(x[chunk_slice])).all():
            index = np.argwhere(~is_finite)[0].tolist()
            index[0] += chunk_slice.start
            location = f"index {index} (row {index[0]}, zero-based)"
            hint = "Inputs must be finite 32-bit floats: impute the value or drop the row."
            raise UserError(f"{source} contains {x[tuple(index)]} at {location}. {hint}")


def _contains_flattened_images(x: np.ndarray) -> bool:
    """Test the values as well as the shape, since many feature tables have a square column count."""
    image_size = math.isqrt(x.shape[1])
    if image_size < 8 or not is_square(x.shape[1]):
        return False
    if image_size == MNIST_IMAGE_SIZE or fits_uint8(x):
        return True
    low, high = compute_value_range(x)
    return image_size >= 16 and low >= 0 and high <= 1
