"""A Flax NNX class or factory as a `Model`. Each forward pass merges a new module from the variables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.tree_util import KeyPath

from jaxdigits.errors import UserError
from jaxdigits.layers.user_code import (
    get_callable_name,
    make_mode_flags,
    reject_nnx_bridge,
    select_keywords,
    translate_tracing_errors,
    unwrap_partial,
)
from jaxdigits.models.custom_model import CustomModel, ForwardPass, LayerCall, LayerPath
from jaxdigits.models.protocol import Variables
from jaxdigits.models.tree_layout import TreeLayout, VariablePath, format_key_path


class _Structure(NamedTuple):
    graph: nnx.GraphDef[Any]
    layout: TreeLayout
    rng_state: nnx.State[Any, Any]  # abstract: keys are derived from the step's key, and never stored


@dataclass(frozen=True)
class NnxModel(CustomModel[Callable[..., Any]]):
    @property
    def name(self) -> str:
        return get_callable_name(self.source)

    def init(self, key: Array) -> Variables:
        state = nnx.state(self._call_factory(key), nnx.Not(nnx.RngState))
        return self.require_params(self._structure.layout.to_variables(state))

    def restore(self, variables: Variables, key: Array | None = None) -> Any:
        """Return a module with the arrays of `variables`, whose RNG streams derive from `key`."""
        graph, layout, rng_state = self._structure
        key = jax.random.key(0) if key is None else key

        def seed_leaf(index: int, leaf: Any) -> Array:
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.split(jax.random.fold_in(key, index), leaf.shape)
            return jnp.zeros(leaf.shape, leaf.dtype)

        leaves, structure = jax.tree.flatten(rng_state)
        seeded = jax.tree.unflatten(structure, [seed_leaf(index, leaf) for index, leaf in enumerate(leaves)])
        return nnx.merge(graph, layout.to_tree(variables), seeded)

    def run_forward_pass(self, variables: Variables, x: Array, forward: ForwardPass) -> tuple[Any, Variables, Any]:
        is_training = forward.context.is_training
        stream_key, call_key = jax.random.split(jax.random.key(0) if forward.key is None else forward.key)
        module = _set_mode(self.restore(variables, stream_key), is_training)
        keywords = make_mode_flags(is_training) | {"rngs": nnx.Rngs(call_key)}
        if type(module).__call__ is not nnx.Sequential.__call__:  # which passes each layer those that it names
            keywords = select_keywords(module.__call__, keywords)
        for path, layer in list(nnx.iter_modules(module)):
            _instrument_layer(tuple(map(str, path)), layer, forward)
        loss_type = nnx.variable_type_from_name("losses", allow_register=True)
        with translate_tracing_errors(f"{self.name} fails on examples of shape {self.input_shape}"):
            outputs, losses = nnx.capture(module, loss_type)(x, **keywords)
        updated = self._structure.layout.to_variables(nnx.state(module)) if is_training else {}
        return outputs, {name: each for name, each in updated.items() if name != "params"}, losses

    @cached_property
    def _structure(self) -> _Structure:
        structures = []

        def record_structure() -> Any:
            graph, state = nnx.split(self._call_factory(jax.random.key(0)))
            rng_state, state = nnx.split_state(state, nnx.RngState, ...)[:2]
            structures.append((graph, TreeLayout(state, partial(_get_variable_path, state))))
            return rng_state

        rng_state = jax.eval_shape(record_structure)
        return _Structure(*structures[0], rng_state)

    def _call_factory(self, key: Array) -> nnx.Module:
        factory, rngs = unwrap_partial(self.source), nnx.Rngs(key)
        # The metaclass of an NNX class hides the signature of its `__init__`.
        function: Any = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
        keywords = select_keywords(function, {"rngs": rngs})
        hint = "To set other arguments of an NNX class, pass model=lambda rngs: Net(..., rngs=rngs)"
        with translate_tracing_errors(f"`model` is called with nnx.Rngs, and {self.name}(rngs) fails. {hint}"):
            module = self.source(**keywords) if keywords else self.source(rngs)
        if not isinstance(module, nnx.Module) or not callable(module):
            raise UserError(
                f"`model` is called with nnx.Rngs and must return an nnx.Module with a __call__ method, but "
                f"{self.name}(rngs) returns a {type(module).__name__}. For Equinox or plain JAX, pass (init, apply)."
            )
        for _, layer in list(nnx.iter_modules(module)):
            reject_nnx_bridge(layer)
            for name, value in list(vars(layer).items()):
                if isinstance(value, jax.core.Tracer):  # before Python 3.14, NNX takes it for a static attribute
                    setattr(layer, name, nnx.data(value))
        return module


def _get_variable_path(state: Any, key_path: KeyPath, leaf: Any) -> VariablePath | None:
    """Select the collection by the type of the Variable that holds `leaf`. A bare NumPy attribute is static."""
    names, node = format_key_path(key_path), state
    for depth, key in enumerate(key_path):
        if isinstance(node, nnx.Variable):
            is_stat = isinstance(node, nnx.BatchStat)
            collection = "params" if isinstance(node, nnx.Param) else "batch_stats" if is_stat else "state"
            return collection, *names[:depth], *names[depth + 1 :]  # without the attribute `value`
        node = node[key.key]
    return ("state", *names) if isinstance(leaf, Array) else None


def _set_mode(module: Any, is_training: bool) -> Any:
    """Set the mode by each NNX convention: `set_view` methods, Boolean attributes, and `train()` or `eval()`."""
    flags = make_mode_flags(is_training)
    module = nnx.view(module, raise_if_not_found=False, use_running_average=not is_training, **flags)
    for _, layer in nnx.iter_modules(module):
        vars(layer).update({name: flag for name, flag in flags.items() if isinstance(vars(layer).get(name), bool)})
    (type(module).train if is_training else type(module).eval)(module)
    return module


def _instrument_layer(path: LayerPath, layer: Any, forward: ForwardPass) -> None:
    """Route the calls of `layer` through `forward`. NNX has no interceptors, so this needs a subclass."""
    if isinstance(layer, nnx.BatchNorm) and layer.dtype is None and forward.compute_dtype != "float32":
        layer.promote_dtype = lambda arrays, **_: arrays  # the default would round the running statistics to `dtype`
    forward.configure_layer(path, layer)
    if callable(layer):
        layer._intercept_call = partial(_call_layer, forward, path)
        object.__setattr__(layer, "__class__", _make_intercepted_class(layer.__class__))


def _call_layer(forward: ForwardPass, path: LayerPath, method: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    return forward.call_layer(partial(method, layer), LayerCall(path, layer, args, kwargs))


@cache
def _make_intercepted_class(cls: Any) -> type:
    @wraps(cls.__call__)
    def call_intercepted(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._intercept_call(cls.__call__, self, args, kwargs)

    namespace = {"__call__": call_intercepted, "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), namespace, pytree=cls._pytree__is_pytree)
