"""An `(init, apply)` pair of pure functions, such as an Equinox or plain JAX model, as a `Model`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from jaxdigits.errors import UserError
from jaxdigits.layers.user_code import make_mode_flags, select_keywords, translate_tracing_errors, unwrap_partial
from jaxdigits.models.custom_model import CustomModel, ForwardPass, LayerCall
from jaxdigits.models.protocol import Variables
from jaxdigits.models.tree_layout import TreeLayout, VariablePath, format_key_path

_LAYER_NAME = "apply"  # the functions are opaque, so the model is one layer


@dataclass(frozen=True)
class FunctionPair:
    """`init(key, x) -> params` and `apply(params, x) -> logits`.

    `apply` also receives each of these that it names: a mode flag such as `train`; `key`, which is None in inference;
    and `state`, in which case `init` returns `(params, state)` and `apply` returns `(logits, state)`.
    """

    init: Callable[..., Any]
    apply: Callable[..., Any]

    def __post_init__(self) -> None:
        if isinstance(getattr(unwrap_partial(self.apply), "__self__", None), nn.Module):
            raise UserError("An (init, apply) pair would train a Linen module's statistics. Pass the module itself.")


@dataclass(frozen=True)
class FunctionModel(CustomModel[FunctionPair]):
    def __post_init__(self) -> None:
        if self.compute_dtype != "float32":
            raise UserError(
                f"precision={self.compute_dtype} cannot change the dtypes within an (init, apply) pair. "
                "Remove precision, and cast the hidden layers' inputs and weights in `apply`."
            )

    @property
    def name(self) -> str:
        return "The (init, apply) pair"

    def init(self, key: Array) -> Variables:
        return self.require_params(self._layout.to_variables(self._call_init(key)))

    def restore(self, variables: Variables) -> Any:
        """Return what the pair's `init` returns, with the arrays of `variables`."""
        tree = self._layout.to_tree(variables)
        return (tree["params"], tree["state"]) if self._has_state else tree["params"]

    def run_forward_pass(self, variables: Variables, x: Array, forward: ForwardPass) -> tuple[Any, Variables, Any]:
        tree, losses = self._layout.to_tree(variables), None
        keywords = make_mode_flags(forward.context.is_training) | {"key": forward.key, "state": tree["state"]}

        def call_apply() -> Any:
            result = self.source.apply(tree["params"], x, **select_keywords(self.source.apply, keywords))
            outputs, tree["state"] = self._split_state(result, "apply", "logits")
            return outputs

        mode = "in training" if forward.context.is_training else "in inference, where key=None"
        with translate_tracing_errors(f"apply(params, x, ...) fails on examples of shape {self.input_shape} {mode}"):
            outputs = forward.call_layer(call_apply, LayerCall((_LAYER_NAME,), self.source, (), {}))
        if isinstance(tree["state"], dict):
            losses = tree["state"].get("losses")
        updated = self._layout.to_variables(tree) if forward.context.is_training else {}
        return outputs, {name: each for name, each in updated.items() if name != "params"}, losses

    def get_layer_name(self, parameter_path: tuple[str, ...]) -> str:
        return _LAYER_NAME

    @cached_property
    def _has_state(self) -> bool:
        return bool(select_keywords(self.source.apply, {"state": None}))

    @cached_property
    def _layout(self) -> TreeLayout:
        layouts = []
        jax.eval_shape(lambda: layouts.append(TreeLayout(self._call_init(jax.random.key(0)), _get_variable_path)))
        return layouts[0]

    def _call_init(self, key: Array) -> dict[str, Any]:
        with translate_tracing_errors(f"init(key, x) fails on examples of shape {self.input_shape}"):
            result = self.source.init(key, jnp.zeros((1, *self.input_shape), jnp.float32))
        params, state = self._split_state(result, "init", "params")
        return {"params": params, "state": state}

    def _split_state(self, result: Any, function_name: str, first_name: str) -> tuple[Any, Any]:
        if not self._has_state:
            return result, None
        if not isinstance(result, tuple) or len(result) != 2:
            raise UserError(
                f"`apply` has a parameter `state`, so `{function_name}` must return ({first_name}, state), "
                f"got a {type(result).__name__}."
            )
        return result


def _get_variable_path(key_path: KeyPath, leaf: Any) -> VariablePath | None:
    """As in Equinox, the leaves of `params` that are not arrays are static. A number in `state` may change."""
    collection, *names = format_key_path(key_path)
    if isinstance(leaf, Array | np.ndarray | np.generic) or (collection == "state" and isinstance(leaf, int | float)):
        return collection, *(names or ["value"])
    return None
