"""Scheduling: runs of layers are applied to a few examples at a time, so that their activations stay in cache."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxdigits.backends.cpu.conv import select_algorithm
from jaxdigits.backends.cpu.dense import uses_all_gather
from jaxdigits.backends.cpu.grouped import is_depthwise
from jaxdigits.backends.cpu.layers import apply_layer, compute_batch_stats, merge_branches
from jaxdigits.backends.cpu.layout import to_nhwc, to_rows
from jaxdigits.backends.fusion import pool_before_activation
from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.layers import Context, Conv, Dense, Residual
from jaxdigits.layers.graph import LayerArrays, LayerNode, Nodes, walk_nodes

# In elements of the largest activation. The Winograd tiles of a chunk then fit one core's cache.
CHUNK_ELEMENTS = 250_000
MAX_UNCHUNKED_ELEMENTS = 1_200_000  # up to here, the loop over chunks costs more than it saves
_RESIDUAL_CHUNK_PIXELS = 4096  # the kernels of a residual stage are larger than its activations


def apply_layers(nodes: Nodes, arrays: LayerArrays, x: Array, context: Context) -> tuple[Array, LayerArrays]:
    nodes, arrays = pool_before_activation(nodes, arrays, context)
    state: LayerArrays = {}

    def apply_segments(nodes: Nodes, x: Array, batch_axis: int) -> Array:
        for segment in _split_into_segments(nodes, context):
            first = segment[0]
            if isinstance(first.layer, Residual) and _needs_whole_batch(first, context):
                x = jnp.moveaxis(x, batch_axis, -2)
                x = merge_branches(first.layer, *(apply_segments(branch, x, -2) for branch in first.branches))
            else:
                if first.uses_batch_statistics(context):
                    params, hwnc = arrays[first.name], jnp.moveaxis(x, batch_axis, -2)
                    batch_stats, state[first.name] = compute_batch_stats(first.layer, hwnc, params, context)
                    arrays[first.name] = params | batch_stats
                x = _apply_in_chunks(segment, arrays, x, context, batch_axis)
            batch_axis = -2
        return jnp.moveaxis(x, batch_axis, -2)

    return to_nhwc(apply_segments(nodes, x, 0)), state


def uses_xla_convolution(nodes: Nodes) -> bool:
    def uses_xla(conv: Conv, channel_count: int) -> bool:
        is_too_large = select_algorithm(conv.size, channel_count) == "xla"
        return not conv.is_built_in() or (is_too_large and not is_depthwise(conv.groups, channel_count))

    return any(uses_xla(node.layer, node.input_shape[-1]) for node in walk_nodes(nodes) if isinstance(node.layer, Conv))


def find_preaveraged_layers(nodes: Nodes, sharding: BatchSharding) -> set[str]:
    dense = [node for node in walk_nodes(nodes) if type(node.layer) is Dense]
    return {node.name for node in dense if uses_all_gather(math.prod(node.input_shape + node.output_shape), sharding)}


def _split_into_segments(nodes: Nodes, context: Context) -> list[list[LayerNode]]:
    """Split before each layer that flattens or needs the whole batch, and after a Residual that needs it."""
    segments: list[list[LayerNode]] = []
    is_open = False
    for node in nodes:
        needs_whole_batch = _needs_whole_batch(node, context)
        if len(node.input_shape) > len(node.output_shape) or needs_whole_batch or not is_open:
            segments.append([])
        segments[-1].append(node)
        is_open = not (needs_whole_batch and node.branches)
    return segments


def _needs_whole_batch(node: LayerNode, context: Context) -> bool:
    return any(each.uses_batch_statistics(context) for each in walk_nodes([node]))


def _apply_in_chunks(segment: Nodes, arrays: LayerArrays, x: Array, context: Context, batch_axis: int) -> Array:
    """Apply `segment` to `x`, whose examples lie along `batch_axis`, and return an HWNC result."""
    batch_axis, example_count, max_size = batch_axis % x.ndim, x.shape[batch_axis], _get_max_activation_size(segment)
    if example_count <= 2 or example_count * max_size <= MAX_UNCHUNKED_ELEMENTS or uses_xla_convolution(segment):
        return _apply_segment(segment, arrays, jnp.moveaxis(x, batch_axis, -2), context)
    for index, node in enumerate(segment):
        # Late layers have small activations and large kernels, so they get their own, larger chunk size.
        starts_stage = index and node.branches and node.output_shape[0] < node.input_shape[0]
        is_small = _get_max_activation_size([node]) and 16 * _get_max_activation_size(segment[index:]) <= max_size
        if starts_stage or is_small:
            x = _apply_in_chunks(segment[:index], arrays, x, context, batch_axis)
            return _apply_in_chunks(segment[index:], arrays, x, context, -2)
    max_chunk_size = max(2, CHUNK_ELEMENTS // max_size)  # the rows of one example are too short to vectorize
    if segment[0].branches:
        max_chunk_size = max(max_chunk_size, _RESIDUAL_CHUNK_PIXELS // math.prod(segment[0].output_shape[:2]))
    if max_chunk_size >= example_count:
        return _apply_segment(segment, arrays, jnp.moveaxis(x, batch_axis, -2), context)
    chunk_size = min(range(max_chunk_size, max_chunk_size // 2, -1), key=lambda size: -example_count % size)

    def split_into_chunks(array: Array, axis: int) -> Array:
        """Return flat chunks, because a short last axis would slow the producer of `array`."""
        padded = jnp.pad(array, [(0, -example_count % chunk_size if i == axis else 0) for i in range(array.ndim)])
        chunks = padded.reshape(math.prod(array.shape[:axis]), math.ceil(example_count / chunk_size), -1).swapaxes(0, 1)
        return chunks.reshape(len(chunks), -1)

    def apply_chunk(chunk: tuple[Array, Array | None]) -> Array:
        inputs = chunk[0].reshape(*x.shape[:batch_axis], chunk_size, *x.shape[batch_axis + 1 :])
        hwnc = jnp.moveaxis(inputs, batch_axis, -2)
        return to_rows(_apply_segment(segment, arrays, hwnc, context._replace(seeds=chunk[1])))

    seeds = None if context.seeds is None else split_into_chunks(context.seeds, 0)
    rows = lax.map(apply_chunk, (split_into_chunks(x, batch_axis), seeds))
    *spatial_shape, channel_count = segment[-1].output_shape
    return rows.swapaxes(0, 1).reshape(*spatial_shape, -1, channel_count)[..., :example_count, :]


def _get_max_activation_size(nodes: Nodes) -> int:
    return max((math.prod(node.output_shape) for node in walk_nodes(nodes) if isinstance(node.layer, Conv)), default=0)


def _apply_segment(segment: Nodes, arrays: LayerArrays, x: Array, context: Context) -> Array:
    for node in segment:
        if isinstance(node.layer, Residual):
            x = merge_branches(node.layer, *(_apply_segment(branch, arrays, x, context) for branch in node.branches))
        else:
            x = apply_layer(node.layer, x, arrays[node.name], node.derive_context(context))
    return x
