"""Training-mode BatchNorm with a closed-form backward pass: one reduction and one elementwise pass each way."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdigits.layers import BatchNorm, Context, Params
from jaxdigits.layers.activations import ACTIVATIONS
from jaxdigits.layers.normalization import require_batch_statistics


class ClosedFormBatchNorm(BatchNorm, register=False):
    """The gradient through the batch statistics is part of `_normalize`, so the statistics themselves have none."""

    def compute_batch_stats(self, x: Array, params: Params, context: Context) -> tuple[Params, Params]:
        axis_name = context.sharding.axis_name
        require_batch_statistics(x, axis_name)
        x, weights = lax.stop_gradient(x).astype(jnp.float32), _get_example_weights(x, context)
        mean, mean_square = _average_over_batch(_sum_over_batch(x * weights, x * x * weights), x, axis_name)
        batch_stats = {"mean": mean, "var": jnp.maximum(mean_square - mean * mean, 0)}
        return batch_stats, self.update_running_stats(params, batch_stats)

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        statistics = params["mean"], lax.rsqrt(params["var"] + self.epsilon), _get_example_weights(x, context)
        x = _normalize(context.sharding.axis_name, x, params["scale"], params["bias"], statistics)
        return ACTIVATIONS[self.activation](x)


def _get_example_weights(x: Array, context: Context) -> Array:
    return jnp.reshape(jnp.float32(context.sharding.example_weights), (-1, *[1] * (x.ndim - 1)))


def _sum_over_batch(first: Array, second: Array) -> tuple[Array, Array]:
    """Sum both arrays over all but the channel axis. A variadic reduction is one kernel."""
    zero = jnp.float32(0)
    return lax.reduce((first, second), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), range(first.ndim - 1))


def _average_over_batch(sums: tuple[Array, Array], x: Array, axis_name: str | None) -> tuple[Array, Array]:
    first, second = (total / math.prod(x.shape[:-1]) for total in sums)
    return lax.pmean((first, second), axis_name) if axis_name else (first, second)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(axis_name: str | None, x: Array, scale: Array, bias: Array, statistics: tuple[Array, ...]) -> Array:
    mean, inverse_std, _ = statistics
    return ((x - mean) * (inverse_std * scale) + bias).astype(x.dtype)


def _forward(axis_name: str | None, x: Array, scale: Array, bias: Array, statistics: tuple[Array, ...]) -> tuple:
    return _normalize(axis_name, x, scale, bias, statistics), (x, scale, statistics)


def _backward(axis_name: str | None, residuals: tuple, gradient: Array) -> tuple[Array, Array, Array, None]:
    x, scale, (mean, inverse_std, weights) = residuals
    gradient, normalized = gradient.astype(jnp.float32), (x - mean) * inverse_std
    grad_bias, grad_scale = sums = _sum_over_batch(gradient, gradient * normalized)
    mean_gradient, mean_projection = _average_over_batch(sums, x, axis_name)
    grad_x = scale * inverse_std * (gradient - weights * (mean_gradient + normalized * mean_projection))
    return grad_x.astype(x.dtype), grad_scale, grad_bias, None


_normalize.defvjp(_forward, _backward)
