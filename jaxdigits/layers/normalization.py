"""Batch normalization, synchronized across devices, and layer normalization."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxdigits.errors import UserError
from jaxdigits.layers.activations import ACTIVATIONS, Activation
from jaxdigits.layers.base import Context, Initializer, Layer, Params, Shape
from jaxdigits.utils.config_types import Fraction, PositiveFloat


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Normalizes each channel by the statistics of the global batch, then applies an activation.

    Attributes:
        momentum: The maximum decay of the running statistics.
        epsilon: Added to the variance.
        activation: "relu", "tanh", "sigmoid", "gelu", "silu" or "none".
    """

    kind = "batchnorm"
    uses_batch_statistics = True

    momentum: Fraction = 0.99
    epsilon: PositiveFloat = 1e-3
    activation: Activation = "none"

    def init_params(self, seed: Array, shape: Shape, initializer: Initializer) -> Params:
        return _init_scale_and_bias(shape)

    def init_state(self, shape: Shape) -> Params:
        zeros = jnp.zeros(shape[-1], jnp.float32)
        return {"mean": zeros, "var": zeros + 1, "count": jnp.zeros((), jnp.float32)}

    def compute_batch_stats(self, x: Array, params: Params, context: Context) -> tuple[Params, Params]:
        require_batch_statistics(x, context.sharding.axis_name)
        x = x.astype(jnp.float32)
        moments = jnp.stack([power.mean(range(1, x.ndim - 1)) for power in (x, x * x)])
        return self.reduce_moments(moments, params, context)

    def reduce_moments(self, moments: Array, params: Params, context: Context) -> tuple[Params, Params]:
        """Finish `compute_batch_stats`, given each example's mean and mean square as (2, N, C)."""
        axis_name, example_weights, _ = context.sharding
        local = (moments * jnp.reshape(example_weights, (-1, 1))).mean(1)
        mean, mean_square = lax.pmean(local, axis_name) if axis_name else local
        batch_stats = {"mean": mean, "var": jnp.maximum(mean_square - mean * mean, 0)}
        return batch_stats, self.update_running_stats(params, batch_stats)

    def update_running_stats(self, params: Params, batch_stats: Params) -> Params:
        """Update an EMA that spans the last tenth of training, up to `momentum`, so that a short run predicts well."""
        weight = jnp.maximum(1 - self.momentum, 10 / (params["count"] + 10))
        averages = {name: params[name] + weight * (value - params[name]) for name, value in batch_stats.items()}
        return averages | {"count": params["count"] + 1}

    def compute_scale_and_offset(self, params: Params) -> tuple[Array, Array]:
        scale = params["scale"] * lax.rsqrt(params["var"] + self.epsilon)
        return scale, params["bias"] - params["mean"] * scale

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        scale, offset = self.compute_scale_and_offset(params)
        return ACTIVATIONS[self.activation]((x * scale + offset).astype(x.dtype))


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Normalizes the features of each example, or the channels of each pixel, then applies an activation.

    Attributes:
        epsilon: Added to the variance.
        activation: "relu", "tanh", "sigmoid", "gelu", "silu" or "none".
    """

    kind = "layernorm"

    epsilon: PositiveFloat = 1e-6
    activation: Activation = "none"

    def init_params(self, seed: Array, shape: Shape, initializer: Initializer) -> Params:
        return _init_scale_and_bias(shape)

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        centered = x - x.mean(-1, jnp.float32, keepdims=True)
        normalized = centered * lax.rsqrt((centered * centered).mean(-1, keepdims=True) + self.epsilon)
        return ACTIVATIONS[self.activation]((normalized * params["scale"] + params["bias"]).astype(x.dtype))


def _init_scale_and_bias(shape: Shape) -> Params:
    return {"scale": jnp.ones(shape[-1], jnp.float32), "bias": jnp.zeros(shape[-1], jnp.float32)}


def require_batch_statistics(x: Array, axis_name: str | None) -> None:
    """Raise `UserError` if the batch has one value for each channel, which BatchNorm would map to its bias."""
    if math.prod(x.shape[:-1]) * (lax.axis_size(axis_name) if axis_name else 1) == 1:
        raise UserError("BatchNorm gets one value for each channel, so it cannot train. Set batch_size to 2 or more.")
