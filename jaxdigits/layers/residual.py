"""The residual block, which contains other layers."""

from dataclasses import dataclass
from functools import reduce

from jax import Array

from jaxdigits.errors import UserError
from jaxdigits.layers.activations import ACTIVATIONS, Activation
from jaxdigits.layers.base import AnyLayer, Layer, Shape


@dataclass(frozen=True)
class Residual(Layer):
    """Computes `activation(body(x) + shortcut(x))`.

    Attributes:
        body: The layers of the main branch.
        shortcut: The layers of the skip connection, which is the identity by default.
        activation: "relu", "tanh", "sigmoid", "gelu", "silu" or "none".
    """

    kind = "residual"

    body: tuple[AnyLayer, ...]
    shortcut: tuple[AnyLayer, ...] = ()
    activation: Activation = "relu"

    @property
    def label(self) -> str:
        return "Residual sum"

    def compute_output_shape(self, shape: Shape) -> Shape:
        body, shortcut = _chain_shapes(self.body, shape), _chain_shapes(self.shortcut, shape)
        if len(body) != len(shape):
            raise UserError("A Residual cannot turn images into vectors. Put Dense, Flatten or GlobalPool after it.")
        if body != shortcut:
            raise UserError(
                f"A Residual's body has output shape {body}, but its shortcut {shortcut}. Pad the body's "
                "convolutions, or pass a matching `shortcut`, such as a Conv of size 1 with the same stride."
            )
        return body

    def merge_branches(self, body: Array, shortcut: Array) -> Array:
        return ACTIVATIONS[self.activation](body + shortcut)


def _chain_shapes(layers: tuple[Layer, ...], shape: Shape) -> Shape:
    return reduce(lambda shape, layer: layer.compute_output_shape(shape), layers, shape)
