"""Max pooling, average pooling and global average pooling."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jax import Array, lax

from jaxdigits.errors import UserError
from jaxdigits.layers.base import Context, Layer, Params, Shape
from jaxdigits.layers.conv import count_windows
from jaxdigits.utils.config_types import NonNegativeInt, PositiveInt


class _WindowPool(Layer, register=False):
    size: int
    stride: int | None
    padding: int

    @property
    def label(self) -> str:
        return f"{self.class_name} {self.size}x{self.size}"

    def compute_output_shape(self, shape: Shape) -> Shape:
        if self.padding >= self.size:
            raise UserError(
                f"{self.class_name}'s padding must be less than size, got padding={self.padding} and size={self.size}."
            )
        return *count_windows(self, shape, self.size - 2 * self.padding, self.stride or self.size), shape[-1]

    def _reduce_windows(self, x: Array, identity: float, operation: Callable[[Array, Array], Array]) -> Array:
        size, stride = self.size, self.stride or self.size
        padding = [(each, each) for each in (0, self.padding, self.padding, 0)]
        return lax.reduce_window(x, identity, operation, (1, size, size, 1), (1, stride, stride, 1), padding)


@dataclass(frozen=True)
class Pool(_WindowPool):
    """Max pooling, from (N, H, W, C) to (N, H', W', C). A tie's gradient goes to the first maximum.

    Attributes:
        size: The window's height and width.
        stride: The step between windows. Defaults to `size`.
        padding: The number of pixels of negative infinity on each side.
    """

    kind = "pool"

    size: PositiveInt = 2
    stride: PositiveInt | None = None
    padding: NonNegativeInt = 0

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        return self._reduce_windows(x, -np.inf, lax.max)


@dataclass(frozen=True)
class AvgPool(_WindowPool):
    """Average pooling, from (N, H, W, C) to (N, H', W', C).

    Attributes:
        size: The window's height and width.
        stride: The step between windows. Defaults to `size`.
        padding: The number of zeros on each side, which count in the average.
    """

    kind = "avgpool"

    size: PositiveInt = 2
    stride: PositiveInt | None = None
    padding: NonNegativeInt = 0

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        return (self._reduce_windows(x.astype(np.float32), 0.0, lax.add) / self.size**2).astype(x.dtype)


@dataclass(frozen=True)
class GlobalPool(Layer):
    """Global average pooling, from (N, H, W, C) to (N, C)."""

    kind = "globalpool"

    def compute_output_shape(self, shape: Shape) -> Shape:
        count_windows(self, shape)
        return shape[-1:]

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        return x.mean((1, 2))
