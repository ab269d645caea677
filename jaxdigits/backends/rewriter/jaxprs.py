"""Backend-independent traversal and analysis of jaxprs."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.sharding import Sharding

CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
# Each output element of these primitives depends only on the operands' elements at the same index.
ELEMENTWISE = frozenset({
    "abs", "add", "add_any", "and", "atan", "clamp", "convert_element_type", "copy", "cos", "div", "eq", "erf", "erfc",
    "exp", "exp2", "expm1", "floor", "ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt",
    "max", "min", "mul", "ne", "neg", "not", "one_minus_square", "or", "pow", "round", "rsqrt", "select_n", "sign",
    "sin", "sqrt", "square", "stop_gradient", "sub", "tanh",
})  # fmt: skip
_ELEMENTWISE_PARAMETERS = "accuracy", "new_dtype", "out_dtype", "rounding_method", "weak_type", "y"


def get_aval(variable: Any) -> jax.core.ShapedArray:
    """Return the shape and dtype of an array-valued variable or literal."""
    return variable.aval


def bind_equation(equation: JaxprEqn, *operands: Any, **overrides: Any) -> list[Any]:
    """Apply the primitive of `equation` to `operands`. `overrides` replace some of its parameters."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*operands, **primitive.get_bind_params(equation.params | overrides))
    return outputs if primitive.multiple_results else [outputs]


def has_only_parameters(equation: JaxprEqn, *names: str) -> bool:
    """Return whether every parameter of `equation` that is not in `names` is None, and no sharding is explicit."""
    arrays = [variable.aval for variable in (*equation.invars, *equation.outvars) if hasattr(variable.aval, "sharding")]
    return not any(array.sharding.mesh.explicit_axes for array in arrays) and all(
        value is None for name, value in equation.params.items() if name not in names
    )


def is_elementwise(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ELEMENTWISE and has_only_parameters(equation, *_ELEMENTWISE_PARAMETERS)


def is_inlinable(equation: JaxprEqn) -> bool:
    """Return whether `equation` is a `jit` that constrains no sharding or layout, and sets no compiler option."""
    params = equation.params
    return (
        equation.primitive.name == "jit"
        and not any(isinstance(each, Sharding) for each in (*params["in_shardings"], *params["out_shardings"]))
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
    )


def walk_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr` and of every jaxpr nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for nested in jaxprs_in_params(equation.params):
            yield from walk_equations(nested)


def walk_inlined_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield the equations of `jaxpr`, with each inlinable `jit` replaced by its body."""
    for equation in jaxpr.eqns:
        yield from walk_inlined_equations(equation.params["jaxpr"].jaxpr) if is_inlinable(equation) else [equation]


def has_traceable_derivatives(jaxpr: Jaxpr) -> bool:
    """Return whether the custom derivatives in `jaxpr` can be traced after the trace of `jaxpr` has ended.

    JAX traces such a rule lazily, so one that closes over an intermediate value would see an escaped tracer.
    """
    custom = (equation for equation in walk_equations(jaxpr) if equation.primitive.name in CUSTOM_DERIVATIVES)
    return all(_trace_value_and_vjp(equation) is not None for equation in custom)


def is_elementwise_call(equation: JaxprEqn, shape: tuple[int, ...]) -> bool:
    """Return whether a custom derivative's function and its rule both map scalars and arrays of `shape` elementwise."""
    output_shapes = [get_aval(variable).shape for variable in equation.outvars]
    if output_shapes != [shape] or (closed := _trace_value_and_vjp(equation)) is None:
        return False
    if closed.consts or closed.effects:
        return False
    return all(_commutes_with_permutation(nested, shape) for nested in walk_equations(closed.jaxpr))


def _commutes_with_permutation(equation: JaxprEqn, shape: tuple[int, ...]) -> bool:
    """An array constant does not, since it is not permuted. The caller checks the equations of nested jaxprs."""
    name, shapes = equation.primitive.name, [get_aval(each).shape for each in (*equation.invars, *equation.outvars)]
    has_array_literal = any(isinstance(each, Literal) and np.ndim(each.val) for each in equation.invars)
    has_constant = any(body.constvars for body in jaxprs_in_params(equation.params))
    if has_array_literal or has_constant or not {*shapes} <= {(), shape}:
        return False
    return (
        is_elementwise(equation)
        or is_inlinable(equation)
        or name in CUSTOM_DERIVATIVES
        or (name == "broadcast_in_dim" and shapes[0] == ())
        or (name == "reduce_sum" and shapes[-1] == ())
    )


def _trace_value_and_vjp(equation: JaxprEqn) -> ClosedJaxpr | None:
    """Return the jaxpr of the forward and backward pass of `equation`, or None if it cannot be traced on its own."""
    constant_count = equation.params["num_consts"]

    def compute_value_and_vjp(*operands: Any) -> Any:
        constants, arguments = operands[:constant_count], operands[constant_count:]
        outputs, pullback = jax.vjp(lambda *arguments: bind_equation(equation, *constants, *arguments), *arguments)
        cotangents = [
            each if jnp.issubdtype(each.dtype, jnp.inexact) else np.zeros(each.shape, jax.dtypes.float0)
            for each in outputs
        ]
        return bind_equation(equation, *operands), outputs, pullback(cotangents)

    try:
        closed = jax.make_jaxpr(compute_value_and_vjp)(*(variable.aval for variable in equation.invars))
    except Exception:  # the rule is user code, which may raise anything
        return None
    return None if any(isinstance(constant, jax.core.Tracer) for constant in closed.consts) else closed
