"""A custom model whose traced program runs on a backend's operations."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdigits.backends import BackendName
from jaxdigits.backends.rewriter import RewriteReport, analyze_function, rewrite_function
from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.layers import Context, Shape
from jaxdigits.models.protocol import Model, TrainingOutputs, Variables, infer_variable_shapes
from jaxdigits.models.summary_table import LayerRow


@dataclass(frozen=True)
class RewrittenModel:
    """The `Model` that computes what `original` does, on `backend`. Initialization and inspection use `original`."""

    original: Model
    backend: BackendName
    batch_size: int

    has_custom_code = True
    supports_shard_map = False

    @property
    def lowering(self) -> BackendName:
        """The backend that training runs on, which is "native" if "tuned" has no operation to replace."""
        return "tuned" if self.backend == "tuned" and self._training_report.replaced_count else "native"

    @property
    def uses_xla_convolution(self) -> bool:
        if self.backend == "tuned":
            return self._training_report.xla_convolution_count > 0
        return self.original.uses_xla_convolution

    def apply(self, variables: Variables, x: Array) -> Array:
        return self.apply_with_auxiliary(variables, x)[0]

    def apply_with_auxiliary(self, variables: Variables, x: Array) -> tuple[Array, Any]:
        apply = self.original.apply_with_auxiliary  # the accelerator backend speeds up only the backward pass
        return (rewrite_function(apply, self.backend) if self.backend == "tuned" else apply)(variables, x)

    def apply_training(self, variables: Variables, x: Array, key: Array, context: Context) -> TrainingOutputs:
        return rewrite_function(self.original.apply_training, self.backend)(variables, x, key, context)

    @cached_property
    def _training_report(self) -> RewriteReport:
        def apply_training(variables: Variables, x: Array) -> TrainingOutputs:
            context = Context(is_training=True, seeds=jnp.zeros(len(x), jnp.uint32))
            return self.original.apply_training(variables, x, jax.random.key(0), context)

        x = jax.ShapeDtypeStruct((self.batch_size, *self.input_shape), jnp.float32)
        return analyze_function(apply_training, self.backend, infer_variable_shapes(self.original), x)

    @property
    def input_shape(self) -> Shape:
        return self.original.input_shape

    @property
    def has_convolution(self) -> bool:
        return self.original.has_convolution

    @property
    def backbone_layers(self) -> frozenset[str]:
        return self.original.backbone_layers

    def init(self, key: Array) -> Variables:
        return self.original.init(key)

    def restore(self, variables: Variables) -> Any:
        """Return the pytree of an `(init, apply)` pair, as `FunctionModel.restore` does."""
        return self.original.restore(variables)  # type: ignore[attr-defined]

    def compute_layer_outputs(self, variables: Variables, x: Array) -> Mapping[str, Array | None]:
        return self.original.compute_layer_outputs(variables, x)

    def summarize_layers(self) -> list[LayerRow]:
        return self.original.summarize_layers()

    def find_preaveraged_layers(self, sharding: BatchSharding) -> set[str]:
        return self.original.find_preaveraged_layers(sharding)
