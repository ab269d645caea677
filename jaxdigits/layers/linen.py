"""Flax Linen modules and plain functions among built-in layers."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from jaxdigits.errors import UserError
from jaxdigits.layers.base import Layer, Shape
from jaxdigits.layers.residual import Residual
from jaxdigits.layers.user_code import (
    get_callable_name,
    is_function,
    make_mode_flags,
    reject_nnx_instance,
    select_keywords,
    translate_tracing_errors,
)


@dataclass(frozen=True)
class LinenLayer(Layer, register=False):
    """A Linen module or a function of one array. It needs a Linen scope, so only `models.mixed` applies it."""

    module: Any

    @property
    def class_name(self) -> str:
        return get_callable_name(self.module)

    def compute_output_shape(self, shape: Shape) -> Shape:
        def apply_layer(x: Array) -> Any:
            module, keywords = self.select_mode(is_training=False)
            return module.init_with_output(jax.random.key(0), x, **keywords)[0]

        with translate_tracing_errors(f"The layer {self.label} fails on examples of shape {shape}"):
            output = jax.eval_shape(apply_layer, jax.ShapeDtypeStruct((2, *shape), "float32"))
        if getattr(output, "shape", ())[:1] != (2,):
            raise UserError(f"The layer {self.label} must return one array whose first axis is the batch axis.")
        return output.shape[1:]

    def select_mode(self, is_training: bool) -> tuple[nn.Module, dict[str, Any]]:
        """Return an unbound module and its call's keywords. Stock layers reject a flag that is given as both."""
        module = self.module if isinstance(self.module, nn.Module) else nn.Sequential([self.module], parent=None)
        flags = make_mode_flags(is_training) | {"use_running_average": not is_training}
        settings = {field.name: flags.pop(field.name) for field in fields(module) if field.name in flags}
        return module.clone(parent=None, **settings), select_keywords(type(module).__call__, flags)


def wrap_linen_layers(layers: Sequence[Any]) -> tuple[Any, ...]:
    """Wrap each Linen module and function in `layers`, and in the branches of its Residuals, in a `LinenLayer`."""

    def wrap_layer(layer: Any) -> Any:
        reject_nnx_instance(layer)
        if isinstance(layer, Residual) and isinstance(layer.body, Sequence) and isinstance(layer.shortcut, Sequence):
            return replace(layer, body=wrap_linen_layers(layer.body), shortcut=wrap_linen_layers(layer.shortcut))
        return LinenLayer(layer) if isinstance(layer, nn.Module) or is_function(layer) else layer

    return tuple(map(wrap_layer, layers))


def contains_linen_layer(layers: Any) -> bool:
    return isinstance(layers, tuple) and any(
        any(map(contains_linen_layer, (layer.body, layer.shortcut)))
        if isinstance(layer, Residual)
        else isinstance(layer, LinenLayer)
        for layer in layers
    )
