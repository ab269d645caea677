"""The accelerator backend's rule: max pooling whose backward pass has no scatter."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxdigits.backends.accelerator.pooling import ArgmaxPool
from jaxdigits.backends.rewriter.feature_map import Value, to_array
from jaxdigits.backends.rewriter.windows import match_pooling
from jaxdigits.layers import Context


def can_replace(equation: JaxprEqn) -> bool:
    return match_pooling(equation, "reduce_window_max") is not None


def apply_rule(equation: JaxprEqn, operands: Sequence[Value]) -> Value | None:
    if not (window := match_pooling(equation, "reduce_window_max")):
        return None
    height_axis, width_axis, batch_axis, channel_axis = window.input_axes
    axes = batch_axis, height_axis, width_axis, channel_axis
    x = jnp.pad(jnp.transpose(to_array(operands[0]), axes), ((0, 0), *window.padding, (0, 0)), constant_values=-np.inf)
    return ArgmaxPool(window.size, window.stride)(x, {}, Context()).transpose(np.argsort(axes))
