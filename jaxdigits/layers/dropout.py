"""Dropout, with a mask that does not depend on how the batch is sharded."""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxdigits import prng
from jaxdigits.layers.base import Context, Layer, Params
from jaxdigits.utils.config_types import Fraction


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes a random fraction of the values and rescales the others.

    Attributes:
        rate: The probability that a value is zeroed.
    """

    kind = "dropout"

    rate: Fraction

    @property
    def label(self) -> str:
        return f"Dropout {self.rate:g}"

    def apply_mask(self, x: Array, channel_seeds: Array, pixel_indices: Array) -> Array:
        """Drop values of `x`. The seed of each example's channel and the pixel indices broadcast to its shape."""
        return jnp.where(prng.uniform(channel_seeds, pixel_indices) >= self.rate, x * (1 / (1 - self.rate)), 0)

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        if context.seeds is None:
            return x
        pixels = x.reshape(len(x), -1, x.shape[-1])
        channel_seeds = prng.fold_in(context.seeds[:, None, None], jnp.arange(x.shape[-1]))
        return self.apply_mask(pixels, channel_seeds, jnp.arange(pixels.shape[1])[:, None]).reshape(x.shape)
