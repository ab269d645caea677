"""Translation of JAX primitives to ONNX nodes. A layer that uses only these primitives needs no export code.

A rule takes the graph, the primitive's operands and its parameters, and returns the result.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from onnx import TensorProto

from jaxdigits.exporting.onnx.graph_builder import GraphBuilder, Shape, TensorView, Value, make_indices

_CALL_PRIMITIVES = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_IDENTITY_PRIMITIVES = ("optimization_barrier", "stop_gradient", "copy")
_ELEMENTWISE_OPERATORS = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "max", "min", "pow")},
    **{name: name.capitalize() for name in ("abs", "neg", "exp", "log", "sqrt", "erf", "tanh")},
    **{"logistic": "Sigmoid", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"},
}
_IDENTITY_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Max": -np.inf}


class UnsupportedOperationError(Exception):
    """The model has no ONNX translation. The message completes the sentence "the model uses ..."."""


def translate_jaxpr(graph: GraphBuilder, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
    """Interpret an open or closed jaxpr for one example. Emit nodes for what depends on the input; fold the rest."""
    jaxpr, constants = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def get_value(variable: Any) -> Value:
        value = variable.val if isinstance(variable, Literal) else environment[variable]
        is_key = jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)  # NumPy cannot hold one
        return value if is_key or isinstance(value, TensorView) else np.asarray(value, variable.aval.dtype)

    for equation in jaxpr.eqns:
        name, params, inputs = equation.primitive.name, equation.params, list(map(get_value, equation.invars))
        if name in _CALL_PRIMITIVES:
            outputs = translate_jaxpr(graph, params.get("call_jaxpr") or params["jaxpr"], inputs)
        elif name in _IDENTITY_PRIMITIVES:
            outputs = inputs
        elif not any(isinstance(value, TensorView) for value in inputs):
            result = equation.primitive.bind(*inputs, **params)
            outputs = result if equation.primitive.multiple_results else [result]
        elif name in _RULES:
            outputs = [_RULES[name](graph, *inputs, **params)]
        else:
            raise UnsupportedOperationError(name)
        environment.update(zip(equation.outvars, outputs, strict=True))
    return list(map(get_value, jaxpr.outvars))


def _emit_elementwise(operator: str, graph: GraphBuilder, *operands: Value, **_: Any) -> Value:
    """Emit `operator`. Skip it if a constant operand is its identity element, and emit max(x, 0) as Relu."""
    if operator == "Max" and isinstance(operands[1], TensorView):
        operands = operands[::-1]
    x, *others = operands
    if others and isinstance(x, TensorView) and isinstance(constant := others[0], np.ndarray):
        x = x.with_indices(np.broadcast_to(x.indices, np.broadcast_shapes(x.indices.shape, constant.shape)))
        if operator in _IDENTITY_ELEMENTS and (constant == _IDENTITY_ELEMENTS[operator]).all():
            return x
        if operator == "Max" and not constant.any():
            return graph.add_elementwise("Relu", x)
    return graph.add_elementwise(operator, *operands)


def _emit_cast(graph: GraphBuilder, x: TensorView, *, new_dtype: Any, **_: Any) -> Value:
    if new_dtype != np.float32:
        raise UnsupportedOperationError(np.dtype(new_dtype).name)
    return graph.add_elementwise("Cast", x, to=TensorProto.FLOAT)


def _reshape_view(graph: GraphBuilder, x: TensorView, *, new_sizes: Shape, dimensions: Shape | None, **_: Any) -> Value:
    return x.with_indices((x.indices.transpose(dimensions) if dimensions else x.indices).reshape(new_sizes))


def _broadcast_view(graph: GraphBuilder, x: TensorView, *, shape: Shape, **params: Any) -> Value:
    new_axes = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return x.with_indices(np.broadcast_to(np.expand_dims(x.indices, new_axes), shape))


def _slice_view(graph: GraphBuilder, x: TensorView, *, strides: Shape | None, **params: Shape) -> Value:
    slices = map(slice, params["start_indices"], params["limit_indices"], strides or [1] * x.indices.ndim)
    return x.with_indices(x.indices[tuple(slices)])


def _emit_concat(graph: GraphBuilder, *operands: Value, dimension: int) -> Value:
    views = [x.with_indices(np.moveaxis(x.indices, dimension, 0)) for x in operands if isinstance(x, TensorView)]
    if len(views) < len(operands):
        raise UnsupportedOperationError("concatenate with a constant")
    shape = np.concatenate([view.indices for view in views]).shape
    name = graph.add_node("Concat", *map(graph.materialize, views), axis=1)
    return TensorView(name, shape, np.moveaxis(make_indices(shape), 0, dimension))


def _emit_reduction(operator: str, graph: GraphBuilder, x: TensorView, *, axes: Shape, **_: Any) -> Value:
    output_shape, indices = _flatten_axes(x, axes)
    operand = graph.materialize(x.with_indices(indices))
    name = graph.add_node(operator, operand, np.array([-1], np.int64), keepdims=int(indices.ndim == 1))
    return TensorView(name, indices.shape[:-1] or (1,), make_indices(output_shape))


def _emit_matmul(graph: GraphBuilder, x: Value, kernel: Value, *, dimension_numbers: Any, **_: Any) -> TensorView:
    (contracted_axes, kernel_axes), (batch_axes, _) = dimension_numbers
    if isinstance(kernel, TensorView) and isinstance(x, np.ndarray) and not batch_axes:  # as Equinox orders them
        swapped = _emit_matmul(graph, kernel, x, dimension_numbers=((kernel_axes, contracted_axes), ((), ())))
        feature_rank = x.ndim - len(contracted_axes)
        return swapped.with_indices(np.moveaxis(swapped.indices, range(-feature_rank, 0), range(feature_rank)))
    if batch_axes or not isinstance(x, TensorView) or isinstance(kernel, TensorView):
        raise UnsupportedOperationError("a matmul that is batched, or is not of activations with weights")
    free_shape, indices = _flatten_axes(x, contracted_axes)
    kernel = np.moveaxis(kernel, kernel_axes, range(len(kernel_axes)))
    feature_shape = kernel.shape[len(kernel_axes) :]
    matrix = kernel.reshape(-1, math.prod(feature_shape))
    if indices.ndim == 1:  # permuting the weights now saves transposing a flattened feature map at run time
        indices, matrix = np.sort(indices), matrix[np.argsort(indices)]
    name = graph.add_node("MatMul", graph.materialize(x.with_indices(indices)), matrix)
    return TensorView(name, (*indices.shape[:-1], matrix.shape[1]), make_indices((*free_shape, *feature_shape)))


def _emit_conv(graph: GraphBuilder, x: Value, kernel: Value, *, dimension_numbers: Any, **params: Any) -> Value:
    if not isinstance(x, TensorView) or isinstance(kernel, TensorView) or max(params["lhs_dilation"]) > 1:
        raise UnsupportedOperationError("a convolution that is transposed, or is not of activations with weights")
    indices, kernel = x.indices.transpose(dimension_numbers.lhs_spec), kernel.transpose(dimension_numbers.rhs_spec)
    if len(indices) > 1:
        raise UnsupportedOperationError("a convolution of several images per example")
    window = _make_window(kernel.shape[2:], params["window_strides"], params["padding"], params["rhs_dilation"])
    operand = graph.materialize(x.with_indices(indices[0]))
    name = graph.add_node("Conv", operand, kernel, group=params["feature_group_count"], **window)
    shape = (len(kernel), *_compute_output_shape(indices.shape[2:], window))
    return TensorView(name, shape, make_indices(shape)[None].transpose(np.argsort(dimension_numbers.out_spec)))


def _emit_pool(operator: str, graph: GraphBuilder, x: TensorView, **params: Any) -> Value:
    per_axis = [params[name] for name in ("window_dimensions", "window_strides", "padding", "window_dilation")]
    axes = [axis for axis, values in enumerate(zip(*per_axis, strict=True)) if values != (1, 1, (0, 0), 1)]
    if not axes:
        return x
    pooled = [tuple(values[axis] for axis in axes) for values in per_axis]
    last_axes, window = range(-len(axes), 0), _make_window(*pooled)
    indices = np.moveaxis(x.indices, axes, last_axes)
    channel_shape, spatial_shape = indices.shape[: -len(axes)], indices.shape[-len(axes) :]
    operand = graph.materialize(x.with_indices(indices.reshape(-1, *spatial_shape)))
    if operator == "MaxPool":
        name = graph.add_node(operator, operand, **window)
    else:  # reduce_window_sum is the mean times the window size
        mean = graph.add_node(operator, operand, count_include_pad=1, **window)
        name = graph.add_node("Mul", mean, np.array(math.prod(window["kernel_shape"]), np.float32))
    output_shape = _compute_output_shape(spatial_shape, window)
    output_indices = np.moveaxis(make_indices((*channel_shape, *output_shape)), last_axes, axes)
    return TensorView(name, (math.prod(channel_shape), *output_shape), output_indices)


def _flatten_axes(x: TensorView, axes: Shape) -> tuple[Shape, np.ndarray]:
    """Return the shape of `x` without `axes`, and its indices with `axes` merged last and unit axes squeezed."""
    indices = np.moveaxis(x.indices, axes, range(-len(axes), 0))
    free_shape = indices.shape[: indices.ndim - len(axes)]
    return free_shape, indices.reshape(*(size for size in free_shape if size != 1), -1)


def _make_window(shape: Shape, strides: Shape, padding: Any, dilations: Shape) -> dict[str, Any]:
    """Return the window attributes of an ONNX convolution or pooling node."""
    return {"kernel_shape": shape, "strides": strides, "pads": np.ravel(padding, "F").tolist(), "dilations": dilations}


def _compute_output_shape(spatial_shape: Shape, window: dict[str, Any]) -> Shape:
    kernel_extent = (np.array(window["kernel_shape"]) - 1) * window["dilations"] + 1
    padded_shape = spatial_shape + np.reshape(window["pads"], (2, -1)).sum(0)
    return tuple(((padded_shape - kernel_extent) // window["strides"] + 1).tolist())


_RULES: dict[str, Callable[..., Value]] = {
    **{name: partial(_emit_elementwise, operator) for name, operator in _ELEMENTWISE_OPERATORS.items()},
    "square": lambda graph, x: graph.add_elementwise("Mul", x, x),
    "integer_pow": lambda graph, x, y: graph.add_elementwise("Pow", x, np.array(y, np.float32)),
    "rsqrt": lambda graph, x, **_: graph.add_elementwise("Reciprocal", graph.add_elementwise("Sqrt", x)),
    "erfc": lambda graph, x, **_: graph.add_elementwise("Sub", np.ones((), "f4"), graph.add_elementwise("Erf", x)),
    "select_n": lambda graph, condition, false, true: graph.add_elementwise("Where", condition, true, false),
    "convert_element_type": _emit_cast,
    "reshape": _reshape_view,
    "squeeze": lambda graph, x, dimensions: x.with_indices(x.indices.squeeze(dimensions)),
    "transpose": lambda graph, x, permutation: x.with_indices(x.indices.transpose(permutation)),
    "broadcast_in_dim": _broadcast_view,
    "slice": _slice_view,
    "concatenate": _emit_concat,
    "reduce_sum": partial(_emit_reduction, "ReduceSum"),
    "reduce_max": partial(_emit_reduction, "ReduceMax"),
    "dot_general": _emit_matmul,
    "conv_general_dilated": _emit_conv,
    "reduce_window_max": partial(_emit_pool, "MaxPool"),
    "reduce_window_sum": partial(_emit_pool, "AveragePool"),
}
