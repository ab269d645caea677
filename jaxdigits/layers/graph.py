"""Shape inference over a sequence of layers, and the reference forward pass that every backend must match."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jax import Array

from jaxdigits import prng
from jaxdigits.layers.base import Context, Layer, Params, Shape
from jaxdigits.layers.residual import Residual

LayerArrays = dict[str, Params]  # by layer name


class LayerNode(NamedTuple):
    """A layer with its position and shapes in a model."""

    layer: Layer
    layer_index: int  # in execution order
    name: str  # as Flax would name it, so that parameters are interchangeable with a stock module's
    input_shape: Shape
    output_shape: Shape
    is_pretrained: bool = False  # if so, its statistics are frozen
    branches: tuple[list["LayerNode"], ...] = ()  # the body and shortcut of a Residual

    def uses_batch_statistics(self, context: Context) -> bool:
        return context.is_training and self.layer.uses_batch_statistics and not self.is_pretrained

    def derive_context(self, context: Context) -> Context:
        """Return `context` with seeds that are unique to this layer."""
        seeds = None if context.seeds is None else prng.fold_in(context.seeds, self.layer_index)
        return context._replace(seeds=seeds)


type Nodes = Sequence[LayerNode]


def infer_shapes(layers: Sequence[Layer], shape: Shape, pretrained_count: int = 0) -> list[LayerNode]:
    """Return a node for each of `layers`, of which the first `pretrained_count` are pretrained."""
    counts = Counter[str]()

    def build_nodes(layers: Sequence[Layer], shape: Shape, pretrained_count: int) -> list[LayerNode]:
        nodes = []
        for index, layer in enumerate(layers):
            class_name, is_pretrained = layer.class_name, index < pretrained_count
            children = (layer.body, layer.shortcut) if isinstance(layer, Residual) else ()
            branches = tuple(build_nodes(branch, shape, len(branch) * is_pretrained) for branch in children)
            name, output_shape = f"{class_name}_{counts[class_name]}", layer.compute_output_shape(shape)
            nodes.append(LayerNode(layer, counts.total(), name, shape, output_shape, is_pretrained, branches))
            shape = output_shape
            counts[class_name] += 1
        return nodes

    return build_nodes(layers, shape, pretrained_count)


def walk_nodes(nodes: Iterable[LayerNode]) -> Iterator[LayerNode]:
    """Yield every node in execution order: a Residual follows its body and its shortcut."""
    for node in nodes:
        for branch in node.branches:
            yield from walk_nodes(branch)
        yield node


def apply_layers(
    nodes: Nodes, arrays: LayerArrays, x: Array, context: Context, outputs: dict[str, Array] | None = None
) -> tuple[Array, LayerArrays]:
    """Apply `nodes` to the batch `x`, and return the result and the updated state of the layers that have any.

    If `outputs` is given, each layer's output is added to it by name.
    """
    state: LayerArrays = {}
    for node in nodes:
        params = arrays[node.name]
        if isinstance(node.layer, Residual):
            body, shortcut = (apply_layers(branch, arrays, x, context, outputs) for branch in node.branches)
            x, state = node.layer.merge_branches(body[0], shortcut[0]), state | body[1] | shortcut[1]
        else:
            if node.uses_batch_statistics(context):
                batch_stats, state[node.name] = node.layer.compute_batch_stats(x, params, context)
                params = params | batch_stats
            x = node.layer(x, params, node.derive_context(context))
        if outputs is not None:
            outputs[node.name] = x
    return x, state
