"""Evaluation of a jaxpr in which a backend's rules take precedence over the primitives."""

from collections.abc import Sequence
from typing import Any, Protocol

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxdigits.backends.rewriter.feature_map import Value, to_array
from jaxdigits.backends.rewriter.jaxprs import bind_equation, is_inlinable


class RuleSet(Protocol):
    def can_replace(self, equation: JaxprEqn) -> bool:
        """Return whether `equation` is a convolution or pooling that `apply_rule` replaces, whatever its operands."""

    def apply_rule(self, equation: JaxprEqn, operands: Sequence[Value]) -> Value | None:
        """Return the only output of `equation`, or None if it must run as written."""


def evaluate_jaxpr(closed: ClosedJaxpr, rules: RuleSet) -> list[Any]:
    """Return the output arrays of `closed`, which has no inputs other than its constants."""
    return [to_array(output) for output in _evaluate(closed, [], rules)]


def _evaluate(closed: ClosedJaxpr, inputs: Sequence[Value], rules: RuleSet) -> list[Value]:
    jaxpr = closed.jaxpr
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))

    def read_values(variables: Sequence[Any]) -> list[Value]:
        return [variable.val if isinstance(variable, Literal) else environment[variable] for variable in variables]

    for equation in jaxpr.eqns:
        operands = read_values(equation.invars)
        if is_inlinable(equation):
            outputs = _evaluate(equation.params["jaxpr"], operands, rules)
        elif (output := rules.apply_rule(equation, operands)) is not None:
            outputs = [output]
        else:
            outputs = bind_equation(equation, *map(to_array, operands))
        environment.update(zip(equation.outvars, outputs, strict=True))
    return read_values(jaxpr.outvars)
