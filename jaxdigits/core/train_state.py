"""The pytrees of training: a batch, the weights that predict, and the complete training state."""

from typing import Any, NamedTuple

import optax
from jax import Array

from jaxdigits.models.protocol import Variables
from jaxdigits.optim.averaging import get_evaluation_params
from jaxdigits.preprocessing.normalization import Scaling

Metrics = dict[str, Array]


class Batch(NamedTuple):
    """The examples of one step.

    Attributes:
        x: (N, H, W, C) images or (N, F) features, not normalized. Each example may be flattened.
        y: (N,) indices into `Learner.classes`, (N, K) class probabilities (soft labels), or (N,) regression targets.
        weight: Optional (N,) nonnegative example weights. The loss and the metrics are weighted means.
    """

    x: Any
    y: Any
    weight: Any = None


class Weights(NamedTuple):
    """The arrays that prediction needs.

    Attributes:
        params: The model's trainable parameters.
        stats: Its other Flax collections, such as "batch_stats".
        scaling: The normalization of inputs and targets.
    """

    params: Any
    stats: Variables
    scaling: Scaling

    @classmethod
    def from_variables(cls, variables: Variables, scaling: Scaling) -> "Weights":
        """Split Flax variables into `params` and `stats`."""
        return cls(variables["params"], {name: each for name, each in variables.items() if name != "params"}, scaling)

    @property
    def variables(self) -> Variables:
        """The Flax variables, for `Module.apply`."""
        return {"params": self.params, **self.stats}


class State(NamedTuple):
    """The training state. Randomness is a function of `key`, `step` and an example's index in the batch.

    Attributes:
        params: The model's trainable parameters.
        stats: Its other Flax collections, such as "batch_stats".
        scaling: The normalization of inputs and targets.
        optimizer: The Optax state.
        rate: The learning rate, before the schedule's multiplier.
        step: The number of steps taken.
        key: The raw data of a PRNG key.
        average: The EMA of `params` and `stats`, if the recipe sets `averaging`.
    """

    params: Any
    stats: Variables
    scaling: Scaling
    optimizer: optax.OptState
    rate: Array
    step: Array
    key: Array
    average: tuple[Any, Variables] | None = None

    @property
    def weights(self) -> Weights:
        """The weights to evaluate: the EMA if there is one, else a schedule-free optimizer's, else the current ones."""
        params, stats = self.average or (get_evaluation_params(self.params, self.optimizer), self.stats)
        return Weights(params, stats, self.scaling)


class Carry(NamedTuple):
    """What the compiled loop carries from step to step."""

    state: State
    totals: Metrics  # summed over the steps of the current epoch, or with `log_steps`, one entry for each of them
