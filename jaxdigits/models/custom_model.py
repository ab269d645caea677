"""What the adapters of a user's model share: mode flags, precision, sharding and the interception of layer calls."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.errors import UserError
from jaxdigits.layers import Context, Shape
from jaxdigits.layers.normalization import require_batch_statistics
from jaxdigits.models.flops import count_flops_by_module, enter_module_scope
from jaxdigits.models.protocol import TrainingOutputs, Variables, find_output_layer, infer_variable_shapes
from jaxdigits.models.summary_table import LayerRow

LayerPath = tuple[str, ...]  # () is the root module


class LayerCall(NamedTuple):
    """The arguments of one call of a Linen or NNX module."""

    path: LayerPath
    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def invoke(self, method: Callable[..., Any]) -> Any:
        return method(*self.args, **self.kwargs)


type Interceptor = Callable[[Callable[..., Any], LayerCall], Any]
"""Replaces a layer's `__call__`, which it receives as its first argument."""


@dataclass(frozen=True)
class ForwardPass:
    """The settings of one call of a custom model, which an adapter applies to each of its layers."""

    key: Array | None = None  # None in inference mode
    context: Context = Context()
    interceptor: Interceptor = lambda method, call: call.invoke(method)
    compute_dtype: str = "float32"
    output_layer: LayerPath = ()

    def configure_layer(self, path: LayerPath, layer: Any) -> None:
        """Set the `dtype` and `axis_name` that a stock layer leaves unset. `layer` is a copy, not the user's object."""
        attributes: dict[str, Any] = {}
        if self.compute_dtype != "float32" and _is_stock(type(layer)) and getattr(layer, "dtype", "absent") is None:
            attributes["dtype"] = jnp.dtype("float32" if path == self.output_layer else self.compute_dtype)
            if hasattr(layer, "force_fp32_for_softmax"):
                attributes["force_fp32_for_softmax"] = True
        if is_stock_layer(layer, "BatchNorm") and layer.axis_name is None:
            attributes["axis_name"] = self.context.sharding.axis_name
        for name, value in attributes.items():
            object.__setattr__(layer, name, value)

    def call_layer(self, method: Callable[..., Any], call: LayerCall) -> Any:
        """Reject a BatchNorm that cannot train, and make Dropout act on a shard as it does on the global batch."""
        _, layer, args, kwargs = call
        axis_name = self.context.sharding.axis_name
        if self.context.is_training and args and is_stock_layer(layer, "BatchNorm") and layer.axis == -1:
            uses_running_average = args[1] if args[1:] else kwargs.get("use_running_average")
            if not (uses_running_average or layer.use_running_average):
                require_batch_statistics(args[0], axis_name)
        if axis_name and args and is_stock_layer(layer, "Dropout"):
            method = partial(_apply_to_global_batch, method, axis_name)
        return self.interceptor(method, call)


@dataclass(frozen=True)
class CustomModel[T]:
    """The base of the `Model` adapters of user code. A subclass implements `init` and `run_forward_pass`."""

    source: T
    input_shape: Shape
    compute_dtype: str = "float32"

    has_custom_code = True
    supports_shard_map = False
    backbone_layers = frozenset[str]()

    @property
    def name(self) -> str:
        """The model's name in summaries and error messages."""
        return type(self.source).__name__

    @cached_property
    def has_convolution(self) -> bool:
        x = jax.ShapeDtypeStruct((1, *self.input_shape), jnp.float32)
        return "conv_general_dilated" in str(jax.make_jaxpr(lambda x: self.apply(self.init(jax.random.key(0)), x))(x))

    @property
    def uses_xla_convolution(self) -> bool:
        return self.has_convolution

    def init(self, key: Array) -> Variables:
        raise NotImplementedError

    def run_forward_pass(self, variables: Variables, x: Array, forward: ForwardPass) -> tuple[Any, Variables, Any]:
        """Return the outputs, the updated collections other than "params", and a pytree of auxiliary losses."""
        raise NotImplementedError

    def apply(self, variables: Variables, x: Array) -> Array:
        return self._run(variables, x, ForwardPass()).outputs

    def apply_with_auxiliary(self, variables: Variables, x: Array) -> tuple[Array, Any]:
        result = self._run(variables, x, ForwardPass())
        return result.outputs, result.auxiliary_outputs

    def apply_training(self, variables: Variables, x: Array, key: Array, context: Context) -> TrainingOutputs:
        """The auxiliary loss is the sum of the means of the values sown into the collection "losses"."""
        return self._run(variables, x, ForwardPass(key, context._replace(is_training=True)))

    def compute_layer_outputs(self, variables: Variables, x: Array) -> dict[str, Array | None]:
        outputs: dict[str, Array | None] = {}
        trace = get_opaque_trace_state()

        def record_output(method: Callable[..., Any], call: LayerCall) -> Any:
            output = call.invoke(method)
            if call.path and isinstance(output, Array):
                outputs["/".join(call.path)] = output if get_opaque_trace_state() == trace else None
            return output

        self._run(variables, x, ForwardPass(interceptor=record_output))
        return outputs

    def summarize_layers(self) -> list[LayerRow]:
        """A last row, named after the model, has the parameters and FLOPs that are in none of its submodules."""
        shapes: dict[str, Shape] = {}

        def record_shape(method: Callable[..., Any], call: LayerCall) -> Any:
            with enter_module_scope(name := "/".join(call.path)):
                output = call.invoke(method)
            if name and isinstance(output, Array):
                shapes[name] = output.shape[1:]
            return output

        variables, batch = infer_variable_shapes(self), jax.ShapeDtypeStruct((1, *self.input_shape), jnp.float32)
        apply = partial(self._run, forward=ForwardPass(interceptor=record_shape))
        sizes, flops = Counter[str](), count_flops_by_module(apply, variables, batch)
        for path, leaf in traverse_util.flatten_dict(variables["params"]).items():
            sizes[self.get_layer_name(path)] += leaf.size
        rows = [LayerRow(name, shape, sizes.pop(name, 0), flops.pop(name, 0)) for name, shape in shapes.items()]
        if sizes.total() or flops.total():
            output_shape = jax.eval_shape(self.apply, variables, batch).shape[1:] or (1,)
            rows.append(LayerRow(self.name, output_shape, sizes.total(), flops.total()))
        return rows

    def get_layer_name(self, parameter_path: tuple[str, ...]) -> str:
        return "/".join(parameter_path[:-1])

    def find_preaveraged_layers(self, sharding: BatchSharding) -> set[str]:
        return set()

    def require_params(self, variables: Variables) -> Variables:
        if "params" not in variables:
            raise UserError(f"{self.name} has no parameters to train.")
        return variables

    def _run(self, variables: Variables, x: Array, forward: ForwardPass) -> TrainingOutputs:
        if self.compute_dtype != "float32":
            output_layer = find_output_layer(replace(self, compute_dtype="float32"))
            forward = replace(forward, compute_dtype=self.compute_dtype, output_layer=output_layer)
        outputs, state, losses = self.run_forward_pass(variables, x, forward)
        logits, auxiliary = outputs if isinstance(outputs, tuple) and len(outputs) == 2 else (outputs, None)
        if not isinstance(logits, Array):
            expected = "one array of logits, or (logits, auxiliary)"
            raise UserError(f"{self.name} must return {expected}, got a {type(outputs).__name__}.")
        auxiliary_loss = jnp.array([jnp.mean(value) for value in jax.tree.leaves(losses)]).sum()
        return TrainingOutputs(logits, state, auxiliary_loss, auxiliary)


def is_stock_layer(layer: Any, class_name: str) -> bool:
    """Return whether `layer` is an instance of Linen's or NNX's class `class_name`, without importing NNX."""
    return any(cls.__name__ == class_name and _is_stock(cls) for cls in type(layer).__mro__)


def _is_stock(cls: type) -> bool:
    return cls.__module__.startswith("flax.")


def _apply_to_global_batch(method: Callable[..., Any], axis_name: str, shard: Array, *args: Any, **kwargs: Any) -> Any:
    global_batch = method(jnp.concatenate([shard] * lax.axis_size(axis_name)), *args, **kwargs)
    return lax.dynamic_slice_in_dim(global_batch, lax.axis_index(axis_name) * len(shard), len(shard))
