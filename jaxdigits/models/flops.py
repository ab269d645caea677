"""Counting the FLOPs of a model's matmuls and convolutions from its jaxpr."""

import math
import re
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

_SCOPE = re.compile(r"<module ([^>]*)>")


def enter_module_scope(path: str) -> AbstractContextManager[None]:
    """Attribute the operations that are traced in this context to the module at `path`."""
    return jax.named_scope(f"<module {path}>")


def count_flops_by_module(function: Callable[..., Any], *args: Any) -> Counter[str]:
    """Trace `function(*args)` and return its FLOPs by the path of the innermost `enter_module_scope`, or by "".

    A multiply-add counts as two FLOPs.
    """

    def count_jaxpr(jaxpr: Any, outer_path: str) -> Counter[str]:
        counts: Counter[str] = Counter()
        for equation in jaxpr.eqns:
            scopes = _SCOPE.findall(str(equation.source_info.name_stack))
            path = scopes[-1] if scopes else outer_path
            counts[path] += _count_primitive_flops(equation)
            bodies = equation.params.get("branches") or equation.params.values()
            nested = [count_jaxpr(body, path) for body in bodies if hasattr(body, "eqns")]
            # A cond counts as its most expensive branch, and a while loop as one iteration.
            for name, flops in max(nested, key=Counter.total, default=Counter()).items():
                counts[name] += flops * equation.params.get("length", 1)
        return counts

    return count_jaxpr(jax.make_jaxpr(function)(*args), "")


def _count_primitive_flops(equation: Any) -> int:
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    rhs_shape, dimensions = equation.invars[1].aval.shape, equation.params["dimension_numbers"]
    output_size = equation.outvars[0].aval.size
    if equation.primitive.name == "dot_general":
        (_, contracted_axes), _ = dimensions
        return 2 * output_size * math.prod(rhs_shape[axis] for axis in contracted_axes)
    fan_in = math.prod(rhs_shape[axis] for axis in dimensions.rhs_spec[1:])
    return 2 * output_size * fan_in // math.prod(equation.params["lhs_dilation"])  # excludes the inserted zeros
