"""Recognizing the two-dimensional convolutions and poolings that the backends implement."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxdigits.backends.rewriter.jaxprs import get_aval, has_only_parameters
from jaxdigits.layers.conv import Padding

_MAX_POOL_SIZE = 5  # the program has one term for each element of the window


class Window(NamedTuple):
    """A square sliding window. `input_axes` and `output_axes` are the permutations from each array to HWNC."""

    size: int
    stride: int
    padding: Padding
    input_axes: tuple[int, ...]
    output_axes: tuple[int, ...]


def match_convolution(equation: JaxprEqn) -> Window | None:
    """Match an undilated float32 convolution at default precision, with any `feature_group_count`."""
    params = equation.params
    known = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers", "preferred_element_type"
    if not (
        equation.primitive.name == "conv_general_dilated"
        and has_only_parameters(equation, *known, "feature_group_count", "batch_group_count")
        and all(get_aval(variable).dtype == jnp.float32 for variable in (*equation.invars, *equation.outvars))
        and {*params["lhs_dilation"], *params["rhs_dilation"], params["batch_group_count"]} == {1}
    ):
        return None
    input_spec, kernel_spec, output_spec = params[
        "dimension_numbers"
    ]  # each lists the two other axes, then the spatial
    sizes = [get_aval(equation.invars[1]).shape[axis] for axis in kernel_spec[2:]]
    axes = [(*spec[2:], *spec[:2]) for spec in (input_spec, output_spec)]
    return _make_window(equation, sizes, params["window_strides"], params["padding"], *axes)


def match_pooling(equation: JaxprEqn, primitive_name: str) -> Window | None:
    """Match an undilated `reduce_window_max` or `reduce_window_sum` over the pixels of floating-point NHWC or NCHW."""
    params = equation.params
    known = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    if not (
        equation.primitive.name == primitive_name
        and has_only_parameters(equation, *known)
        and get_aval(equation.invars[0]).dtype in (jnp.float32, jnp.bfloat16, jnp.float16)
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
        and len(params["window_dimensions"]) == 4
        and max(params["window_dimensions"]) <= _MAX_POOL_SIZE
    ):
        return None
    per_axis = list(zip(params["window_dimensions"], params["window_strides"], params["padding"], strict=True))
    for axes in (1, 2, 0, 3), (2, 3, 0, 1):
        if all(per_axis[axis] == (1, 1, (0, 0)) for axis in axes[2:]):
            sizes, strides, padding = zip(*(per_axis[axis] for axis in axes[:2]), strict=True)
            return _make_window(equation, sizes, strides, padding, axes, axes)
    return None


def _make_window(
    equation: JaxprEqn,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    input_axes: tuple[int, ...],
    output_axes: tuple[int, ...],
) -> Window | None:
    """Return None unless the window is square, no array is empty, and every window covers at least one pixel."""
    dimensions = [size for variable in (*equation.invars, *equation.outvars) for size in get_aval(variable).shape]
    if not (
        all(isinstance(size, int) and size > 0 for size in dimensions)  # a dimension is symbolic under `jax.export`
        and len(sizes) == 2
        and len(set(sizes)) == len(set(strides)) == 1
        and all(0 <= width < sizes[0] for widths in padding for width in widths)
    ):
        return None
    padding = tuple((int(before), int(after)) for before, after in padding)
    return Window(int(sizes[0]), int(strides[0]), padding, input_axes, output_axes)
