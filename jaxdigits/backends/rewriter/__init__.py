"""A backend's convolution and pooling for any JAX function, by tracing it and evaluating its jaxpr with other rules.

The rewriter sees primitives, not modules, so it does not depend on a model's library. A rule applies only if it knows
every parameter of an equation. All other equations are bound as traced, and so are the bodies of `scan`, `while`,
`cond`, `checkpoint` and custom derivatives. Only `jit` is inlined.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.core import Tracer
from jax.extend.core import ClosedJaxpr

from jaxdigits.backends import BackendName
from jaxdigits.backends.rewriter import accelerator_rules, cpu_rules
from jaxdigits.backends.rewriter.interpreter import RuleSet, evaluate_jaxpr
from jaxdigits.backends.rewriter.jaxprs import has_traceable_derivatives, walk_equations, walk_inlined_equations

_RULE_SETS: dict[BackendName, RuleSet] = {"tuned": cpu_rules, "native": accelerator_rules}
_TRACED = object()


class RewriteReport(NamedTuple):
    """What `rewrite_function` does to one call of a function."""

    replaced_count: int
    """The number of convolutions and poolings that the backend replaces."""
    xla_convolution_count: int
    """The number of convolutions that run as written, whose gradient on a CPU is very slow inside a loop."""


def rewrite_function[**P, T](function: Callable[P, T], backend: BackendName) -> Callable[P, T]:
    """Return `function` with the operations of `backend`. Values and reverse-mode gradients are equal up to rounding.

    Args:
        function: A function that JAX can trace, such as a model's `apply(variables, batch)`. Arguments and outputs that
            are not tracers pass through unchanged. A call with no tracer among its arguments runs as written.
        backend: "tuned" replaces float32 convolution and pooling by those of the CPU backend. "native" replaces max
            pooling by that of the accelerator backend.
    """

    def call_rewritten(*args: P.args, **kwargs: P.kwargs) -> T:
        if not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            return function(*args, **kwargs)  # the backends' operations are fast only when they are compiled together
        closed, template = _trace_function(lambda: function(*args, **kwargs))
        if not _build_report(closed, backend).replaced_count:
            return function(*args, **kwargs)
        outputs = iter(evaluate_jaxpr(closed, _RULE_SETS[backend]))
        return jax.tree.map(lambda leaf: next(outputs) if leaf is _TRACED else leaf, template)

    return call_rewritten


def analyze_function(function: Callable[..., Any], backend: BackendName, *args: Any) -> RewriteReport:
    """Report on `rewrite_function(function, backend)(*args)`. Only the shapes and dtypes of `args` are used."""
    return _build_report(_trace_function(function, *args)[0], backend)


def _trace_function(function: Callable[..., Any], *args: Any) -> tuple[ClosedJaxpr, Any]:
    """Return the jaxpr of the traced leaves of `function(*args)`, and that pytree with `_TRACED` for each of them."""
    templates = []

    def compute_traced_leaves(*args: Any) -> list[Any]:
        result = function(*args)
        templates.append(jax.tree.map(lambda leaf: _TRACED if isinstance(leaf, Tracer) else leaf, result))
        return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, Tracer)]

    return jax.make_jaxpr(compute_traced_leaves)(*args), templates[0]


def _build_report(closed: ClosedJaxpr, backend: BackendName) -> RewriteReport:
    replaced = [each for each in walk_inlined_equations(closed.jaxpr) if _RULE_SETS[backend].can_replace(each)]
    if replaced and not has_traceable_derivatives(closed.jaxpr):
        replaced = []
    total_count, replaced_count = (
        sum(equation.primitive.name == "conv_general_dilated" for equation in equations)
        for equations in (walk_equations(closed.jaxpr), replaced)
    )
    return RewriteReport(len(replaced), total_count - replaced_count)
