"""The loss that training minimizes, and the metrics that it reports."""

from dataclasses import dataclass
from functools import reduce
from itertools import starmap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxdigits.core.train_state import Metrics
from jaxdigits.errors import UserError
from jaxdigits.preprocessing.normalization import Scaling
from jaxdigits.recipes.config import Recipe
from jaxdigits.recipes.custom_objects import LossFn, Metric, MetricFn, MissingCode, get_keywords
from jaxdigits.tasks import Task

CUSTOM_LOSS_COLUMN = "own_loss"

_MISSING_KEYWORD_HINTS = {
    "params": "Pass params=state.params.",
    "auxiliary": "The model must return (logits, auxiliary), in training and in inference mode.",
}


class WeightedTargets(NamedTuple):
    """One term of a step's loss. With mixup there are two: the examples' own targets, and their partners'."""

    y: Array
    weights: ArrayLike


@dataclass(frozen=True)
class Objective:
    """The task's loss and metric, with the custom ones of `recipe`. Each has one value for each example."""

    task: Task
    recipe: Recipe

    @property
    def metric_names(self) -> list[str]:
        return ["loss", self.task.metric_name, *self._custom_metrics]

    def compute_means(
        self, outputs: Array, targets: list[WeightedTargets], scaling: Scaling, **extras: Any
    ) -> tuple[Array, Metrics]:
        """Return the loss and the metrics: their weighted means over the examples, summed over `targets`."""
        takes_auxiliary = isinstance(self.recipe.loss, MissingCode) or "auxiliary" in get_keywords(self.recipe.loss)
        if extras.get("auxiliary") is not None and not takes_auxiliary:
            raise UserError(
                "The model returns a tuple (logits, auxiliary), but the loss ignores `auxiliary`. Pass a "
                'loss(logits, y, *, auxiliary). To add a term to any loss, call self.sow("losses", name, value) in a '
                'module, or return it in state["losses"] from `apply`.'
            )

        def compute_term(y: Array, weights: ArrayLike) -> tuple[Array, Metrics]:
            arguments = outputs, y, scaling
            per_example = self.compute_losses(*arguments, **extras), self.compute_metrics(*arguments, **extras)
            return jax.tree.map(lambda values: jnp.mean(values * weights, dtype=jnp.float32), per_example)

        return reduce(optax.tree.add, starmap(compute_term, targets))

    def compute_losses(self, outputs: Array, y: Array, scaling: Scaling, **extras: Any) -> Array:
        """`extras` are the keywords that a custom loss may name: `params` and `auxiliary`."""
        if self.recipe.loss:
            return self._apply_custom(CUSTOM_LOSS_COLUMN, self.recipe.loss, outputs, y, scaling, extras)
        return self.task.compute_losses(outputs, y, scaling.targets, self.recipe.label_smoothing)

    def compute_metrics(self, outputs: Array, y: Array, scaling: Scaling, **extras: Any) -> Metrics:
        losses = self.task.compute_losses(outputs, y, scaling.targets)
        metric = self.task.compute_metric(outputs, y, scaling.targets).astype(jnp.float32)
        functions = self._custom_metrics.items()
        custom = {name: self._apply_custom(name, each, outputs, y, scaling, extras) for name, each in functions}
        return {"loss": losses, self.task.metric_name: metric, **custom}

    def validate_outputs(self, outputs: Array) -> Array:
        """Return the model's `outputs` as float32 (N, output_dim), or raise `UserError`."""
        expected, actual = self.task.output_dim, outputs.shape[1:]
        if actual != (expected,) and (actual, expected) != ((), 1):
            requirement = f"task={self.recipe.task} on this data needs {expected} outputs"
            hint = "Change its last layer, or `task`."
            raise UserError(f"The model returns shape {actual} for each example, but {requirement}. {hint}")
        return outputs.reshape(-1, expected).astype(jnp.float32)

    @property
    def _custom_metrics(self) -> dict[str, MetricFn]:
        functions = {CUSTOM_LOSS_COLUMN: self.recipe.loss, **(self.recipe.metrics or {})}
        return {name: each for name, each in functions.items() if each and not isinstance(each, MissingCode | Metric)}

    def _apply_custom(
        self, name: str, function: LossFn, outputs: Array, y: Array, scaling: Scaling, extras: dict[str, Any]
    ) -> Array:
        """A batch mean is rejected, because it would include padding and depend on the sharding."""
        keywords = {key: extras.get(key) for key in get_keywords(function)} if name == CUSTOM_LOSS_COLUMN else {}
        for key, value in keywords.items():
            if value is None:
                raise UserError(f"The loss takes `{key}`, but received none. {_MISSING_KEYWORD_HINTS[key]}")
        values = jnp.asarray(function(self.task.get_loss_inputs(outputs, scaling.targets), y, **keywords), jnp.float32)
        if values.shape != y.shape[:1]:
            hint = "" if name == CUSTOM_LOSS_COLUMN else " For a metric of the whole split, use jd.Metric."
            shapes = f"expected {y.shape[:1]}, got {values.shape}"
            raise UserError(f"{name} must return a value for each example: {shapes}.{hint}")
        return values
