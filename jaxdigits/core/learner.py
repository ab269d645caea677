"""The `Learner`: a recipe as the pure functions `init`, `step` and `predict`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdigits.backends import BackendName, select_backend
from jaxdigits.core.builders import build_model, build_train_step, compute_step_counts
from jaxdigits.core.data_spec import DataSpec
from jaxdigits.core.objective import Objective
from jaxdigits.core.prepare_data import prepare_splits
from jaxdigits.core.train_state import Batch, Metrics, State, Weights
from jaxdigits.data import DataSource, load_data
from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.errors import UserError
from jaxdigits.models.protocol import Variables, merge_variables
from jaxdigits.models.rewritten import RewrittenModel
from jaxdigits.models.sequential import SequentialModel
from jaxdigits.models.timm_weights import load_backbone_variables
from jaxdigits.preprocessing.normalization import Scaling
from jaxdigits.recipes import presets
from jaxdigits.recipes.config import Recipe
from jaxdigits.utils.filesystem import PathLike


class Learner:
    """A recipe as pure functions, for a custom training loop. They work under `jit`, `scan`, `vmap` and `pmap`.

    Args:
        recipe: A recipe's name, a TOML file or a `Recipe`.
        data: The data that fixes the input shape, the classes and the normalization, or a run's `problem`.
        scaling: The normalization, in place of the one fitted on the training examples.
        platform: Where the functions will run: "cpu", "gpu" or "tpu". Defaults to JAX's default backend.
        lowering: The backend, "tuned" or "native". Defaults to the fastest for `platform`. If "native" is passed,
            a custom model runs exactly as written.

    Raises:
        UserError: The recipe is invalid, or does not fit the data.
    """

    def __init__(
        self,
        recipe: Recipe | PathLike,
        data: DataSource | DataSpec,
        *,
        scaling: Scaling | None = None,
        platform: str | None = None,
        lowering: BackendName | None = None,
    ) -> None:
        self.recipe = recipe = presets.recipe(recipe)
        self._pretrained: Variables = {}  # given a DataSpec, the caller supplies the backbone's weights
        if not isinstance(data, DataSpec):
            data, fitted_scaling, *_ = prepare_splits(recipe, load_data(data))
            scaling = scaling or fitted_scaling
            if recipe.backbone:
                self._pretrained = load_backbone_variables(recipe.backbone, data.inputs.shape[-1])
        self.problem, self.classes, self.scaling = data, data.classes, scaling or Scaling()
        self._backend = lowering or select_backend(platform or jax.default_backend(), recipe.compute_dtype)
        self.task = data.build_task(recipe)
        self.step_counts = compute_step_counts(recipe, data.example_count)
        learning_rate = getattr(recipe.optimizer, "learning_rate", 1)
        self.learning_rate = np.float32(1 if recipe.schedule.function else learning_rate)
        self.model = build_model(recipe, data.inputs.shape, self.task.output_dim, self._backend)
        if lowering != "native" and not isinstance(self.model, SequentialModel):
            self.model = RewrittenModel(self.model, self._backend, recipe.batch_size)
        self.train_step = build_train_step(recipe, self.model, Objective(self.task, recipe), self.step_counts)

    @property
    def lowering(self) -> BackendName:
        """The backend that trains the model: "native" for a custom model in which "tuned" has nothing to replace."""
        return self.model.lowering if isinstance(self.model, RewrittenModel) else self._backend

    @property
    def metric_names(self) -> list[str]:
        """The keys of the metrics that `step` returns."""
        return list(self.train_step.metric_names)

    @property
    def has_custom_code(self) -> bool:
        """Whether any of the model, optimizer, loss and metrics is the user's code."""
        return bool(self.recipe.custom_objects) or self.model.has_custom_code

    def init(self, key: Array) -> State:
        """Return the state before the first step, given a PRNG `key`."""
        pretrained, scaling = jax.tree.map(jnp.asarray, (self._pretrained, self.scaling))
        params, stats, _ = Weights.from_variables(merge_variables(self.model.init(key), pretrained), scaling)
        ema = jax.tree.map(jnp.copy, (params, stats)) if self.recipe.averaging else None
        opt_state, learning_rate = self.train_step.optimizer.init(params), jnp.asarray(self.learning_rate)
        return State(params, stats, scaling, opt_state, learning_rate, jnp.int32(0), jax.random.key_data(key), ema)

    def step(self, state: State, batch: Batch, axis_name: str | None = None) -> tuple[State, Metrics]:
        """Take one training step.

        Args:
            state: The result of `init` or of an earlier step.
            batch: The batch, or this device's shard of it.
            axis_name: The axis of `pmap` or `shard_map` over which to all-reduce gradients and BatchNorm statistics.

        Returns:
            The new state, and the scalar `metric_names`, averaged over the global batch.

        Raises:
            UserError: The batch has the wrong shape or, outside `jit`, a class index or a weight is out of range.
        """
        x, weight = self._reshape_inputs(batch.x), None if batch.weight is None else jnp.asarray(batch.weight, "f4")
        self._validate_targets(batch)
        return self.train_step(state, Batch(x, jnp.asarray(batch.y), weight), BatchSharding(axis_name))

    def outputs(self, weights: Weights | State, x: ArrayLike) -> Array:
        """Return the model's (N, output_dim) outputs in inference mode, for inputs `x` as in `Batch`."""
        return self.apply_model(weights, x)[0]

    def apply_model(self, weights: Weights | State, x: ArrayLike) -> tuple[Array, Any]:
        """Return the result of `outputs`, and the model's auxiliary outputs or None."""
        weights = weights.weights if isinstance(weights, State) else weights
        x = weights.scaling.inputs.transform(self._reshape_inputs(x))
        outputs, auxiliary = self.model.apply_with_auxiliary(weights.variables, x)
        return self.train_step.objective.validate_outputs(outputs), auxiliary

    def predict(self, weights: Weights | State, x: ArrayLike) -> Array:
        """Return (N, K) class probabilities, or (N,) values in the targets' units, for inputs `x` as in `Batch`."""
        return self.task.compute_predictions(self.outputs(weights, x), weights.scaling.targets)

    def objective(
        self, outputs: Array, y: Array, scaling: Scaling, *, params: Any = None, auxiliary: Any = None
    ) -> Array:
        """Return the (N,) losses that training minimizes, given the result of `outputs`, and the loss's keywords."""
        return self.train_step.objective.compute_losses(outputs, y, scaling, params=params, auxiliary=auxiliary)

    def measure(
        self, outputs: Array, y: Array, scaling: Scaling, *, params: Any = None, auxiliary: Any = None
    ) -> Metrics:
        """Return the (N,) loss, accuracy or absolute error, and custom metrics, given the arguments of `objective`."""
        return self.train_step.objective.compute_metrics(outputs, y, scaling, params=params, auxiliary=auxiliary)

    def _validate_targets(self, batch: Batch) -> None:
        y, weight, count = batch.y, batch.weight, np.shape(batch.x)[0]
        shapes = [(count,), (count, len(self.classes))] if self.classes else [(count,)]
        if y.shape not in shapes:
            expected = " or ".join(map(str, shapes))
            raise UserError(f"batch.y must have one value for each example, with shape {expected}, got {y.shape}.")
        if weight is not None and np.shape(weight) != (count,):
            raise UserError(f"batch.weight must have shape {(count,)}, got {np.shape(weight)}.")
        if self.classes and y.ndim == 1 and not isinstance(y, jax.core.Tracer):
            for label in np.setdiff1d(y, range(len(self.classes))):
                raise UserError(f"The class index {label} is out of range: use 0 to {len(self.classes) - 1}.")
        if not (weight is None or isinstance(weight, jax.core.Tracer) or np.min(weight) >= 0):
            raise UserError(f"batch.weight must be nonnegative, got {np.min(weight)}.")

    def _reshape_inputs(self, x: ArrayLike) -> Array:
        expected, actual = self.model.input_shape, np.shape(x)[1:]
        if actual not in (expected, (math.prod(expected),)) and (*actual, 1) != expected:
            raise UserError(f"The batch has examples of shape {actual}, but the model takes {expected}.")
        return jnp.reshape(x, (np.shape(x)[0], *expected))
