"""The CPU backend's rules for convolution and pooling, whose outputs are feature maps in its layout."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from jaxdigits.backends.cpu.conv import select_algorithm
from jaxdigits.backends.cpu.grouped import convolve_grouped
from jaxdigits.backends.cpu.layout import to_rows
from jaxdigits.backends.cpu.pooling import max_pool
from jaxdigits.backends.rewriter.feature_map import FeatureMap, Value, to_array, to_feature_map
from jaxdigits.backends.rewriter.jaxprs import get_aval
from jaxdigits.backends.rewriter.layout_rules import apply_in_layout
from jaxdigits.backends.rewriter.windows import Window, match_convolution, match_pooling
from jaxdigits.distributed.sharding import BATCH_AXIS, REPLICATED

type _Operation = Callable[..., Array]  # maps a `Window`, an HWNC array and any HWIO kernel to an HWNC array


def can_replace(equation: JaxprEqn) -> bool:
    return _select_operation(equation) is not None


def apply_rule(equation: JaxprEqn, operands: Sequence[Value]) -> Value | None:
    if not (selection := _select_operation(equation)):
        return apply_in_layout(equation, operands)
    operation, window = selection
    kernels = []
    for kernel in operands[1:]:
        output_axis, input_axis, *spatial_axes = equation.params["dimension_numbers"].rhs_spec
        kernels.append(jnp.transpose(to_array(kernel), (*spatial_axes, input_axis, output_axis)))
    x = to_feature_map(operands[0], window.input_axes)
    return FeatureMap.from_transposed(_apply_on_shards(partial(operation, window), x, *kernels), window.output_axes)


def _select_operation(equation: JaxprEqn) -> tuple[_Operation, Window] | None:
    if window := match_convolution(equation):
        channel_count = get_aval(equation.invars[0]).shape[window.input_axes[-1]]
        return None if select_algorithm(window.size, channel_count) == "xla" else (_convolve, window)
    for name, operation in ("reduce_window_max", _pool_maximum), ("reduce_window_sum", _pool_sum):
        if (window := match_pooling(equation, name)) and get_aval(equation.invars[0]).dtype == jnp.float32:
            return operation, window
    return None


def _convolve(window: Window, x: Array, kernel: Array) -> Array:
    return convolve_grouped(x, kernel, window.stride, window.padding)


def _pool_maximum(window: Window, x: Array) -> Array:
    rows = jnp.pad(x.reshape(*x.shape[:2], -1), (*window.padding, (0, 0)), constant_values=-np.inf)
    return max_pool(rows.reshape(*rows.shape[:2], *x.shape[2:]), window.size, window.stride, 0)


def _pool_sum(window: Window, x: Array) -> Array:
    return _convolve(window, x, jnp.ones((window.size, window.size, 1, x.shape[-1]), x.dtype))


def _apply_on_shards(operation: Callable[..., Array], x: FeatureMap, *kernels: Array) -> Array:
    """Apply `operation` to each device's examples of `x`, and return the HWNC result.

    The rest of the program is partitioned by `jit`, so it sees the global batch. The partitioner would replicate these
    operations, which merge the sharded axis into others.
    """

    def apply_between_barriers(x: Array, *kernels: Array) -> Array:
        y = operation(lax.optimization_barrier(to_rows(x)).reshape(x.shape), *kernels)
        return lax.optimization_barrier(to_rows(y)).reshape(y.shape)

    if x.shard_count == 1:
        return apply_between_barriers(x.transposed, *kernels)
    mesh, spec = jax.typeof(x.rows).sharding.mesh, PartitionSpec(None, None, BATCH_AXIS)
    in_specs = spec, *[REPLICATED] * len(kernels)
    mapped = jax.shard_map(apply_between_barriers, mesh=mesh, in_specs=in_specs, out_specs=spec, check_vma=False)
    return mapped(x.transposed, *kernels)
