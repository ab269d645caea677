"""Activation functions, by name."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

Activation = Literal["relu", "tanh", "sigmoid", "gelu", "silu", "none"]


@jax.custom_jvp
def relu(x: Array) -> Array:
    """Like `jax.nn.relu`, but the gradient reads the output, so that the input is never stored."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, y, x: jnp.where(y != 0, tangent, 0))  # XLA would rewrite y > 0 as x > 0

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "relu": relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "gelu": jax.nn.gelu,  # the tanh approximation, as in Flax
    "silu": jax.nn.silu,
    "none": lambda x: x,
}


def apply_bias_activation(x: Array, bias: Array | None, activation: Activation) -> Array:
    return ACTIVATIONS[activation](x if bias is None else (x + bias).astype(x.dtype))
