"""Rules that keep a feature map in the CPU backend's layout between convolutions. Each returns None if it cannot."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxdigits.backends.cpu.normalization import center_and_scale
from jaxdigits.backends.rewriter.feature_map import FeatureMap, Value, broadcast_to_rows, to_feature_map
from jaxdigits.backends.rewriter.jaxprs import (
    CUSTOM_DERIVATIVES,
    bind_equation,
    get_aval,
    has_only_parameters,
    is_elementwise,
    is_elementwise_call,
)

_RESHAPE_PARAMETERS = {
    "reshape": ("new_sizes",),  # with `dimensions`, it also transposes
    "squeeze": ("dimensions",),
    "broadcast_in_dim": ("shape", "broadcast_dimensions"),
}


def apply_in_layout(equation: JaxprEqn, operands: Sequence[Value]) -> Value | None:
    """Return the output of `equation` without converting its feature maps, or None if it has none or no rule."""
    maps = [operand for operand in operands if isinstance(operand, FeatureMap)]
    rule = _apply_elementwise if is_elementwise(equation) else _RULES.get(equation.primitive.name)
    if not (maps and rule and all(getattr(variable.aval, "size", 0) for variable in equation.outvars)):
        return None
    return rule(equation, operands, max(maps, key=lambda each: each.rows.size))


def _apply_elementwise(equation: JaxprEqn, operands: Sequence[Value], x: FeatureMap) -> Value | None:
    shape = get_aval(equation.outvars[0]).shape
    if any(shape[axis] != x.shape[axis] for axis in x.axes[:3]):
        return None
    rows_shape = len(x.rows), math.prod(shape) // len(x.rows)
    rows = [broadcast_to_rows(operand, shape, x.axes) for operand in operands]
    name = equation.primitive.name
    is_per_channel = (
        [jnp.shape(each) for each in rows] == [x.rows.shape, (1, x.rows.shape[1])]
        and operands[0] is x
        and x.rows.dtype == get_aval(equation.outvars[0]).dtype == jnp.float32
    )
    if name == "mul" and is_per_channel and x.centering:
        return FeatureMap(center_and_scale(*x.centering, rows[1]), shape, x.axes)
    broadcast = (jnp.broadcast_to(each, rows_shape) if jnp.ndim(each) else each for each in rows)
    [output] = bind_equation(equation, *broadcast)
    return FeatureMap(output, shape, x.axes, (x.rows, rows[1]) if name == "sub" and is_per_channel else None)


def _apply_custom_derivative(equation: JaxprEqn, operands: Sequence[Value], x: FeatureMap) -> Value | None:
    """The call was traced for `x.shape`, but an elementwise function accepts the elements in any order."""
    if not is_elementwise_call(equation, x.shape):
        return None
    shapes = [get_aval(variable).shape for variable in equation.invars]
    split_shape = len(x.rows), x.shard_count, -1  # with the shards outermost, no element moves on or between devices
    permuted = [
        to_feature_map(operand, x.axes).rows.reshape(split_shape).swapaxes(0, 1).reshape(shape) if shape else operand
        for operand, shape in zip(operands, shapes, strict=True)
    ]
    [output] = bind_equation(equation, *permuted)
    rows = output.reshape(x.shard_count, len(x.rows), -1).swapaxes(0, 1).reshape(x.rows.shape)
    return FeatureMap(rows, x.shape, x.axes)


def _apply_reduction(equation: JaxprEqn, operands: Sequence[Value], x: FeatureMap) -> Value | None:
    if not has_only_parameters(equation, "axes") or x.rows.dtype != jnp.float32:
        return None
    reduced_axes = equation.params["axes"]
    positions = tuple(sorted(x.axes.index(axis) for axis in reduced_axes))
    # The axes of the output, in the order in which the reduction of the transposed array leaves them.
    axes = tuple(axis - sum(each < axis for each in reduced_axes) for axis in x.axes if axis not in reduced_axes)
    if equation.primitive.name == "reduce_sum" and positions[:2] == (0, 1):
        transposed = lax.optimization_barrier(x.rows.sum(0)).reshape(1, 1, *x.transposed_shape[2:])
    else:  # in one stage, because the gradient of a maximum is divided equally between ties
        transposed = x.transposed
    [output] = bind_equation(equation, transposed, axes=positions)
    if min(positions, default=3) >= 3:
        return FeatureMap.from_transposed(output, axes)
    return output.transpose([axes.index(axis) for axis in range(len(axes))])


def _apply_reshape(equation: JaxprEqn, operands: Sequence[Value], x: FeatureMap) -> Value | None:
    """Split, merge, add or remove axes other than H, W and N, as GroupNorm, LayerNorm and `vmap` do."""
    shape, name = get_aval(equation.outvars[0]).shape, equation.primitive.name
    broadcast_axes = list(equation.params.get("broadcast_dimensions", ()))
    is_reshape = math.prod(shape) == x.rows.size and broadcast_axes == sorted(broadcast_axes)
    if not (is_reshape and has_only_parameters(equation, *_RESHAPE_PARAMETERS[name])):
        return None
    other_axes, preserved_axes = list(range(len(shape))), []
    for axis in x.axes[:3]:
        extent = math.prod(x.shape[:axis]), x.shape[axis]
        matches = [each for each in other_axes if (math.prod(shape[:each]), shape[each]) == extent]
        if not matches:
            return None
        preserved_axes.append(matches[0])
        other_axes.remove(matches[0])
    return FeatureMap(x.rows, shape, (*preserved_axes, *other_axes))


def _apply_concatenation(equation: JaxprEqn, operands: Sequence[Value], x: FeatureMap) -> Value | None:
    if not has_only_parameters(equation, "dimension") or not all(get_aval(each).size for each in equation.invars):
        return None
    transposed = [to_feature_map(operand, x.axes).transposed for operand in operands]
    return FeatureMap.from_transposed(lax.concatenate(transposed, x.axes.index(equation.params["dimension"])), x.axes)


_RULES: dict[str, Callable[[JaxprEqn, Sequence[Value], FeatureMap], Value | None]] = {
    **dict.fromkeys(CUSTOM_DERIVATIVES, _apply_custom_derivative),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _apply_reduction),
    **dict.fromkeys(_RESHAPE_PARAMETERS, _apply_reshape),
    "concatenate": _apply_concatenation,
}
