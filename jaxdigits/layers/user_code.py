"""The conventions for calling a user's model code."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from jaxdigits.errors import UserError


def make_mode_flags(is_training: bool) -> dict[str, Any]:
    """Return the value of the mode flag under each of its customary names."""
    return dict.fromkeys(("train", "training", "is_training"), is_training) | {"deterministic": not is_training}


def select_keywords(function: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Return those of `keywords` that are named parameters of `function`."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in keywords.items() if name in parameters}


def is_function(value: Any) -> bool:
    """Return whether `value` is a function, possibly transformed or partial, and not a class or a callable module."""
    return isinstance(value, partial) or inspect.isroutine(inspect.unwrap(value))


def unwrap_partial(function: Any) -> Any:
    return function.func if isinstance(function, partial) else function


def get_callable_name(function: Any) -> str:
    function = unwrap_partial(function)
    return getattr(function, "__name__", type(function).__name__)


def reject_nnx_bridge(value: Any) -> None:
    if _inherits_from(value, "flax.nnx.bridge"):
        raise UserError(
            "nnx.bridge is not supported, because it does not switch the wrapped module's training mode. "
            "Pass the NNX class itself, as model=Net, or the Linen module itself."
        )


def reject_nnx_instance(value: Any) -> None:
    reject_nnx_bridge(value)
    if _inherits_from(value, "flax.nnx") and not isinstance(value, type):
        name = type(value).__name__
        raise UserError(
            f"{name} is an initialized NNX module, so `seed` would not affect its weights. Pass the whole model's "
            f"class or factory: model={name}, or model=lambda rngs: {name}(..., rngs=rngs). To start from the "
            "weights of an instance, pass model=lambda rngs: instance."
        )


@contextmanager
def translate_tracing_errors(description: str) -> Iterator[None]:
    """Raise an error in the shapes or arguments of user code as a `UserError` that starts with `description`."""
    try:
        yield
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(f"{description}: {error}") from error


def _inherits_from(value: Any, package: str) -> bool:
    """Compare by name, because importing NNX is slow."""
    return any(cls.__module__.startswith(package) for cls in type(value).__mro__)
