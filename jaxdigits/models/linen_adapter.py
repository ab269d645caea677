"""A user's Flax Linen module as a `Model`."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from jaxdigits.layers import Context
from jaxdigits.layers.user_code import make_mode_flags, reject_nnx_bridge, select_keywords
from jaxdigits.models.custom_model import CustomModel, ForwardPass, LayerCall
from jaxdigits.models.protocol import Variables


class LinenModel(CustomModel[nn.Module]):
    def init(self, key: Array) -> Variables:
        module, keywords = self.select_mode(Context())
        with nn.intercept_methods(partial(_intercept_method, ForwardPass())):
            x = jnp.zeros((1, *self.input_shape), "float32")
            variables = module.init({"params": key, "dropout": key}, x, **keywords)
        return self.require_params({name: each for name, each in variables.items() if not _is_sown(each)})

    def run_forward_pass(self, variables: Variables, x: Array, forward: ForwardPass) -> tuple[Any, Variables, Any]:
        module, keywords = self.select_mode(forward.context)
        with nn.intercept_methods(partial(_intercept_method, forward)):
            if forward.key is None:
                return module.apply(variables, x, **keywords), {}, ()
            # Flax derives other streams from "params".
            rngs = {"dropout": forward.key, "params": jax.random.fold_in(forward.key, 1)}
            state_names = [name for name in variables if name != "params"]
            inputs = {name: collection for name, collection in variables.items() if name != "losses"}
            outputs, updated = module.apply(inputs, x, rngs=rngs, mutable=[*state_names, "losses"], **keywords)
        updated = dict(updated)
        losses = updated.pop("losses", ())
        return outputs, {name: (variables | updated)[name] for name in state_names}, losses

    def select_mode(self, context: Context) -> tuple[nn.Module, dict[str, Any]]:
        """Return the module and its call's keywords. The mode flag is an argument, or else a field."""
        module, flags = self.source, make_mode_flags(context.is_training)
        if keywords := select_keywords(type(module).__call__, flags):
            return module, keywords
        return module.clone(**{field.name: flags[field.name] for field in fields(module) if field.name in flags}), {}


def _is_sown(collection: Any) -> bool:
    """`sow` appends to a tuple at each call, so such a collection is an output and not state."""
    return any(isinstance(value, tuple) for value in traverse_util.flatten_dict(collection).values())


def _intercept_method(forward: ForwardPass, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    reject_nnx_bridge(layer)
    if layer.scope is not None:  # an unbound module is the user's own object, and has no path
        forward.configure_layer(layer.path, layer)
        if context.method_name == "__call__":
            return forward.call_layer(method, LayerCall(layer.path, layer, args, kwargs))
    return method(*args, **kwargs)
