"""The fully connected layer, and flattening."""

import math
from dataclasses import dataclass

from jax import Array

from jaxdigits.layers.activations import Activation, apply_bias_activation
from jaxdigits.layers.base import Context, Initializer, Layer, Params, Shape
from jaxdigits.layers.initializers import init_kernel_and_bias
from jaxdigits.utils.config_types import PositiveInt


@dataclass(frozen=True)
class Flatten(Layer):
    """Reshapes (N, H, W, C) to (N, H * W * C)."""

    kind = "flatten"

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        return x.reshape(len(x), -1)


@dataclass(frozen=True)
class Dense(Layer):
    """A matmul, a bias and an activation, from (N, ...) to (N, units). It flattens its input.

    Attributes:
        units: The number of output features.
        activation: "relu", "tanh", "sigmoid", "gelu", "silu" or "none".
    """

    kind = "dense"

    units: PositiveInt
    activation: Activation = "relu"

    @property
    def label(self) -> str:
        return f"Dense {self.units}"

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (self.units,)

    def init_params(self, seed: Array, shape: Shape, initializer: Initializer) -> Params:
        return init_kernel_and_bias(seed, (math.prod(shape), self.units), initializer)

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        x = x.reshape(len(x), -1) @ params["kernel"].astype(x.dtype)
        return apply_bias_activation(x, params["bias"], self.activation)
