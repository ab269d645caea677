"""A sequence of built-in layers and Flax Linen modules, as one Linen module with a submodule for each layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxdigits import prng
from jaxdigits.layers import Context, Layer, Residual
from jaxdigits.layers.base import Initializer
from jaxdigits.layers.graph import LayerNode, apply_layers, infer_shapes
from jaxdigits.layers.linen import LinenLayer
from jaxdigits.models.linen_adapter import LinenModel


class MixedNetwork(nn.Module):
    """Built-in layers have the variable names, initial values and dropout masks that they have in a `Network`."""

    layers: tuple[Layer, ...]
    initializer: Initializer

    @nn.compact
    def __call__(self, x: Array, context: Context, compute_dtype: str) -> Array:
        seed = prng.key_to_seed(self.make_rng("params")) if self.is_initializing() else None

        def apply_nodes(nodes: Sequence[LayerNode], x: Array) -> Array:
            for node in nodes:
                if isinstance(node.layer, LinenLayer):
                    module, keywords = node.layer.select_mode(context.is_training)
                    x = module.clone(parent=self, name=node.name)(x, **keywords)
                else:
                    inputs = [apply_nodes(branch, x) for branch in node.branches] or [x]
                    x = _BuiltInLayer(node, self.initializer, name=node.name)(inputs, context, seed)
            return x

        *hidden_nodes, output_node = infer_shapes(self.layers, x.shape[1:])
        return apply_nodes([output_node], apply_nodes(hidden_nodes, x.astype(compute_dtype)).astype(jnp.float32))


class _BuiltInLayer(nn.Module):
    node: LayerNode
    initializer: Initializer

    @nn.compact
    def __call__(self, inputs: list[Array], context: Context, seed: Array | None) -> Array:
        """`inputs` are the outputs of a Residual's branches, or one batch. `seed` is given only to initialize."""
        layer, layer_index, name, shape, *_ = self.node
        if isinstance(layer, Residual):
            return layer.merge_branches(*inputs)
        if seed is not None:
            self._put_collection("params", layer.init_params(prng.fold_in(seed, layer_index), shape, self.initializer))
            self._put_collection("batch_stats", layer.init_state(shape))
        arrays = {**self.variables.get("params", {}), **self.variables.get("batch_stats", {})}
        x, state = apply_layers([self.node], {name: arrays}, inputs[0], context)
        self._put_collection("batch_stats", state.get(name, {}))
        return x

    @nn.nowrap
    def _put_collection(self, collection: str, arrays: dict[str, Array]) -> None:
        for name, array in arrays.items():
            self.put_variable(collection, name, array)


@dataclass(frozen=True)
class MixedModel(LinenModel):
    def select_mode(self, context: Context) -> tuple[nn.Module, dict[str, Any]]:
        return self.source, {"context": context, "compute_dtype": self.compute_dtype}
