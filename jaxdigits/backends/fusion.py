"""Graph rewrites that pay on every platform."""

from dataclasses import dataclass, replace

from jax import Array

from jaxdigits.layers import BatchNorm, Context, Conv, Layer, Params, Pool
from jaxdigits.layers.activations import Activation, apply_bias_activation
from jaxdigits.layers.graph import LayerArrays, LayerNode, Nodes

_MONOTONIC_ACTIVATIONS = ("relu", "tanh", "sigmoid", "none")  # these commute with max pooling


@dataclass(frozen=True)
class BiasActivation(Layer, register=False):
    activation: Activation

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        return apply_bias_activation(x, params.get("bias"), self.activation)


def pool_before_activation(nodes: Nodes, arrays: LayerArrays, context: Context) -> tuple[list[LayerNode], LayerArrays]:
    """Move a convolution's bias and activation after the max pooling that follows, where they see fewer values.

    A BatchNorm between the two that uses its running statistics is first folded into the convolution.
    """
    pending, rewritten, arrays = list(nodes), [], dict(arrays)
    while pending:
        node, params = pending[0], arrays[pending[0].name]
        is_foldable = not any(each.uses_batch_statistics(context) for each in pending[1:2])
        match [each.layer if each.layer.is_built_in() else None for each in pending[:3]]:
            case [Conv(activation="none") as conv, BatchNorm() as norm, Pool()] if is_foldable:
                scale, offset = norm.compute_scale_and_offset(arrays[pending[1].name])
                arrays[node.name] = {"kernel": params["kernel"] * scale, "bias": params.get("bias", 0) * scale + offset}
                pending[:2] = [node._replace(layer=replace(conv, activation=norm.activation))]
            case [Conv() as conv, Pool(), *_] if conv.activation in _MONOTONIC_ACTIVATIONS:
                pool, name = pending[1], f"{node.name}/bias"
                arrays |= {node.name: {"kernel": params["kernel"]}, name: params}
                bias = pool._replace(layer=BiasActivation(conv.activation), name=name, input_shape=pool.output_shape)
                rewritten += [node._replace(layer=replace(conv, activation="none")), pool, bias]
                del pending[:2]
            case _:
                branches = []
                for branch in node.branches:
                    branch, arrays = pool_before_activation(branch, arrays, context)
                    branches.append(branch)
                rewritten.append(pending.pop(0)._replace(branches=tuple(branches)))
    return rewritten, arrays
