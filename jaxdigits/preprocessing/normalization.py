"""Normalization of inputs and targets. It is fitted on the training examples and stored with the weights."""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdigits.errors import UserError

ScalingName = Literal["standardise", "unit", "imagenet", "none"]

_CHUNK_ELEMENTS = 2**20
_IMAGENET_MEAN_STD = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])


class Affine(NamedTuple):
    """The transformation `(x - shift) / scale`."""

    shift: Any = np.float32(0)
    scale: Any = np.float32(1)

    def transform(self, x: Array) -> Array:
        return (x.astype(jnp.float32) - self.shift) * (1 / self.scale)

    def inverse_transform(self, x: Array) -> Array:
        return x * self.scale + self.shift


class Scaling(NamedTuple):
    """The normalization of a model's inputs and of its regression targets."""

    inputs: Affine = Affine()
    targets: Affine = Affine()


def fit_affine(name: ScalingName, values: np.ndarray, indices: np.ndarray) -> Affine:
    """Fit the normalization `name` on `values[indices]`, reading a memory map in chunks.

    "standardise" uses one mean and standard deviation for images, and one for each column of a table. "unit" divides
    uint8 by 255, and any other dtype by its largest magnitude.
    """
    if name == "none":
        return Affine()
    if name == "imagenet":
        return _fit_imagenet(values)
    if name == "unit" and values.dtype == np.uint8:
        return Affine(scale=np.float32(255))
    chunk_size = max(1, _CHUNK_ELEMENTS // values[0].size)
    chunks = (values[indices[start : start + chunk_size]] for start in range(0, len(indices), chunk_size))
    if name == "unit":
        return Affine(scale=np.float32(max(np.abs(chunk).max() for chunk in chunks) or 1))
    columns = values.shape[1:] if values.ndim == 2 else ()
    origin = 0 if values.dtype == np.uint8 else values[indices[0]].reshape(-1, *columns)[0].astype(np.float64)
    count, total, squares = np.sum([_sum_powers(chunk.reshape(-1, *columns), origin) for chunk in chunks], axis=0)
    mean = total / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 0))
    return Affine(np.float32(origin + mean), np.float32(np.where(std > 0, std, 1)))


def _fit_imagenet(values: np.ndarray) -> Affine:
    if values.ndim != 4 or values.shape[-1] not in (1, 3):
        shape = values.shape[1:]
        raise UserError(f"A pretrained backbone needs grayscale or RGB images, got examples of shape {shape}.")
    low, high = (0, 255) if values.dtype == np.uint8 else (values.min(), values.max())
    if low < 0 or high > 255:
        raise UserError(f"A pretrained backbone needs pixels from 0 to 1 or to 255, got {low:g} to {high:g}.")
    mean_std = _IMAGENET_MEAN_STD if values.shape[-1] == 3 else _IMAGENET_MEAN_STD.mean(axis=1)
    return Affine(*(mean_std * (1 if high <= 1 + 1e-6 else 255)).astype(np.float32))


def _sum_powers(chunk: np.ndarray, origin: Any) -> np.ndarray:
    """Return the count, sum and sum of squares along axis 0. Subtracting `origin` avoids catastrophic cancellation."""
    if chunk.dtype == np.uint8:
        total, squares = chunk.sum(0, np.uint32), np.square(chunk, dtype=np.uint16).sum(0, np.uint64)
    else:
        total, squares = (chunk - origin).sum(0), np.square(chunk - origin).sum(0)
    return np.array(np.broadcast_arrays(len(chunk), total, squares), np.float64)
