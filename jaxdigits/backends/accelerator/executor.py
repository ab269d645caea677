"""The graph rewrites of the accelerator backend, followed by the reference forward pass."""

from collections.abc import Sequence

from jax import Array

from jaxdigits.backends.accelerator.normalization import ClosedFormBatchNorm
from jaxdigits.backends.accelerator.pooling import ArgmaxPool
from jaxdigits.backends.fusion import pool_before_activation
from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.layers import BatchNorm, Context, Conv, Pool, graph
from jaxdigits.layers.graph import LayerArrays, LayerNode, walk_nodes


def apply_layers(
    nodes: Sequence[LayerNode], arrays: LayerArrays, x: Array, context: Context
) -> tuple[Array, LayerArrays]:
    nodes, arrays = pool_before_activation(nodes, arrays, context)
    return graph.apply_layers([_substitute_layer(node, context) for node in nodes], arrays, x, context)


def uses_xla_convolution(nodes: Sequence[LayerNode]) -> bool:
    return any(isinstance(node.layer, Conv) for node in walk_nodes(nodes))


def find_preaveraged_layers(nodes: Sequence[LayerNode], sharding: BatchSharding) -> set[str]:
    return set()


def _substitute_layer(node: LayerNode, context: Context) -> LayerNode:
    layer = node.layer
    if type(layer) is Pool and context.is_training:
        layer = ArgmaxPool(**vars(layer))
    elif type(layer) is BatchNorm and node.uses_batch_statistics(context):
        layer = ClosedFormBatchNorm(**vars(layer))
    branches = tuple([_substitute_layer(each, context) for each in branch] for branch in node.branches)
    return node._replace(layer=layer, branches=branches)
