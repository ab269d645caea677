"""The HWNC implementation of each built-in layer. Any other layer runs its own code, between two transposes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdigits import prng
from jaxdigits.backends.cpu.dense import matmul, uses_all_gather
from jaxdigits.backends.cpu.grouped import average_pool, convolve_grouped
from jaxdigits.backends.cpu.layout import apply_elementwise, compute_moments, to_hwnc, to_nhwc, to_rows
from jaxdigits.backends.cpu.pooling import max_pool
from jaxdigits.backends.fusion import BiasActivation
from jaxdigits.layers import (
    AvgPool,
    BatchNorm,
    Context,
    Conv,
    Dense,
    Dropout,
    GlobalPool,
    Layer,
    LayerNorm,
    Params,
    Pool,
    Residual,
)
from jaxdigits.layers.activations import ACTIVATIONS, Activation
from jaxdigits.layers.normalization import require_batch_statistics


def apply_layer(layer: Layer, x: Array, params: Params, context: Context) -> Array:
    match layer if layer.is_built_in() else None:
        case Conv() as conv:
            x = convolve_grouped(x, params["kernel"], conv.stride, conv.compute_padding(x.shape[:2]))
            return _apply_bias_activation(x, params.get("bias"), conv.activation)
        case BiasActivation(activation):
            return _apply_bias_activation(x, params.get("bias"), activation)
        case Dense(_, activation):
            kernel, sharding = params["kernel"], context.sharding
            axis_name = sharding.axis_name if uses_all_gather(kernel.size, sharding) else None
            x = matmul(to_nhwc(x).reshape(x.shape[-2], -1), kernel, axis_name)
            return _apply_bias_activation(x, params["bias"], activation)
        case BatchNorm() as norm:
            scale_and_offset = norm.compute_scale_and_offset(params)
            return apply_elementwise(lambda x, a, b: _activate(x * a + b, norm.activation), x, *scale_and_offset)
        case Pool(size, stride, padding):
            return max_pool(x, size, stride or size, padding)
        case AvgPool(size, stride, padding):
            return average_pool(x, size, stride or size, padding)
        case LayerNorm():  # the channels are last in both layouts
            return layer(x, params, context)
        case GlobalPool():
            return to_rows(x).mean(0).reshape(x.shape[-2:])
        case Dropout() as dropout:
            return x if context.seeds is None else _apply_dropout(dropout, x, context.seeds)
    return to_hwnc(layer(to_nhwc(x), params, context))


def compute_batch_stats(layer: Layer, x: Array, params: Params, context: Context) -> tuple[Params, Params]:
    if type(layer) is not BatchNorm:
        return layer.compute_batch_stats(to_nhwc(x), params, context)
    require_batch_statistics(x, context.sharding.axis_name)
    return layer.reduce_moments(compute_moments(x), params, context)


def merge_branches(layer: Residual, body: Array, shortcut: Array) -> Array:
    if not layer.is_built_in():
        return to_hwnc(layer.merge_branches(to_nhwc(body), to_nhwc(shortcut)))
    return _activate(to_rows(body) + to_rows(shortcut), layer.activation).reshape(body.shape)


def _apply_dropout(layer: Dropout, x: Array, seeds: Array) -> Array:
    def apply_mask(x: Array, seeds: Array) -> Array:
        return layer.apply_mask(x, seeds, lax.broadcasted_iota(jnp.uint32, (len(x), *[1] * seeds.ndim), 0))

    return apply_elementwise(apply_mask, x, prng.fold_in(seeds[:, None], jnp.arange(x.shape[-1])))


def _apply_bias_activation(x: Array, bias: Array | None, activation: Activation) -> Array:
    if bias is None:
        return apply_elementwise(lambda x: _activate(x, activation), x)
    return apply_elementwise(lambda x, bias: _activate(x + bias, activation), x, bias)


def _activate(x: Array, activation: Activation) -> Array:
    return _relu(x) if activation == "relu" else ACTIVATIONS[activation](x)


@jax.custom_jvp
def _relu(x: Array) -> Array:
    return lax.optimization_barrier(jnp.maximum(x, 0))


@_relu.defjvp
def _compute_relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Read the mask from the output, which is in memory anyway, so that the input is never materialized."""
    y = _relu(*primals)
    return y, jnp.where(y > 0, lax.optimization_barrier(tangents[0]), 0)
