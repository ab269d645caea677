"""The interface through which training and inference use any model."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
from flax import traverse_util
from jax import Array
from jax.typing import ArrayLike

from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.layers import Context, Shape
from jaxdigits.models.summary_table import LayerRow

Variables = dict[str, Any]  # Flax collections: "params", "batch_stats", ...


class TrainingOutputs(NamedTuple):
    outputs: Array
    model_state: Variables  # the updated collections other than "params"
    auxiliary_loss: ArrayLike = 0.0
    auxiliary_outputs: Any = None  # what the model returns beside its logits


class Model(Protocol):
    """A model of normalized float32 inputs of shape (N, *input_shape)."""

    @property
    def input_shape(self) -> Shape: ...

    @property
    def has_custom_code(self) -> bool:
        """Whether tracing the model runs the user's code, which may change between calls."""

    @property
    def has_convolution(self) -> bool: ...

    @property
    def uses_xla_convolution(self) -> bool:
        """Whether training needs the gradient of XLA's convolution, which on a CPU is very slow inside a loop."""

    @property
    def supports_shard_map(self) -> bool:
        """Whether every layer is correct when it sees one shard of the batch. If not, `jit` partitions the model."""

    @property
    def backbone_layers(self) -> frozenset[str]:
        """The names of the pretrained layers."""

    def init(self, key: Array) -> Variables: ...

    def apply(self, variables: Variables, x: Array) -> Array:
        """Return the outputs in inference mode."""

    def apply_with_auxiliary(self, variables: Variables, x: Array) -> tuple[Array, Any]:
        """Return the result of `apply`, and what else the model returns, or None."""

    def apply_training(self, variables: Variables, x: Array, key: Array, context: Context) -> TrainingOutputs:
        """Apply the model in training mode. `key` is the same on every device."""

    def compute_layer_outputs(self, variables: Variables, x: Array) -> Mapping[str, Array | None]:
        """Return each layer's output in inference mode, by name, in execution order.

        It is None for a layer inside a transformation such as `scan` or `remat`, whose values cannot leave it.
        """

    def summarize_layers(self) -> list[LayerRow]:
        """Return each layer's output shape, parameter count and FLOPs for one example, in execution order."""

    def find_preaveraged_layers(self, sharding: BatchSharding) -> set[str]:
        """Return the layers whose kernel gradient `apply_training` averages over devices itself."""


def infer_variable_shapes(model: Model) -> Variables:
    return jax.eval_shape(lambda: model.init(jax.random.key(0)))


def infer_layer_shapes(model: Model) -> dict[str, Shape]:
    """Return the output shape of each layer for one example, by name, in execution order."""
    return {name: shape for name, shape in _trace_layer_shapes(model).items() if shape is not None}


def _trace_layer_shapes(model: Model) -> dict[str, Shape | None]:
    shapes: dict[str, Shape | None] = {}

    def record_shapes(x: Array) -> None:  # a returned dict would be sorted by key
        outputs = model.compute_layer_outputs(model.init(jax.random.key(0)), x)
        shapes.update({name: None if output is None else output.shape[1:] for name, output in outputs.items()})

    jax.eval_shape(record_shapes, jax.ShapeDtypeStruct((1, *model.input_shape), "float32"))
    return shapes


def find_output_layer(model: Model) -> tuple[str, ...]:
    """Return the path of the last layer with parameters, or () if only the root module has any."""
    with_params = {path[:-1] for path in traverse_util.flatten_dict(infer_variable_shapes(model)["params"])}
    paths = [tuple(name.split("/")) for name in _trace_layer_shapes(model)]
    return next((path for path in reversed(paths) if path in with_params), ())


def merge_variables(variables: Variables, overrides: Variables) -> Variables:
    """Return the layers of both arguments. `overrides` takes precedence."""
    return {name: variables.get(name, {}) | overrides.get(name, {}) for name in variables | overrides}
