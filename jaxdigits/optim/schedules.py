"""Learning-rate schedules, as multipliers of the optimizer's learning rate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import jax.numpy as jnp
import optax
from pydantic import Field

from jaxdigits.utils.config_types import Config, Fraction, NonNegativeInt, PositiveInt


@dataclass(frozen=True)
class Schedule(Config):
    """A learning-rate schedule.

    Attributes:
        name: "constant", "exponential", "cosine" or "linear" (both to zero), "one-cycle" (a linear warm-up from 1/25
            of the learning rate, then a cosine), "plateau" or "custom".
        decay: For "exponential", the multiplier after each epoch.
        warmup: For "one-cycle", the fraction of the steps that warms up.
        factor: For "plateau", the multiplier whenever validation has not improved for `patience` epochs.
        patience: For "plateau", in epochs.
        warmup_steps: The length of a linear warm-up. A "cosine" or "linear" decay starts after it.
        function: For "custom", an Optax schedule: the learning rate itself, as a function of the step. A recipe
            also takes such a function directly as its `schedule`.
    """

    name: Literal["constant", "exponential", "cosine", "linear", "one-cycle", "plateau", "custom"] = "constant"
    decay: Annotated[float, Field(gt=0, le=1)] = 0.95
    warmup: Fraction = 0.3
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.5
    patience: PositiveInt = 3
    warmup_steps: NonNegativeInt = 0
    function: Callable[[Any], Any] | None = None

    applicable_to: ClassVar = {
        "decay": ("exponential",),
        "warmup": ("one-cycle",),
        "factor": ("plateau",),
        "patience": ("plateau",),
        "warmup_steps": ("constant", "exponential", "cosine", "linear", "plateau", "custom"),
        "function": ("custom",),
    }

    @property
    def depends_on_length(self) -> bool:
        """Whether the learning rate at a step depends on the total step count."""
        return self.name in ("cosine", "linear", "one-cycle")


def build_schedule(config: Schedule, step_count: int, steps_per_epoch: int) -> optax.Schedule:
    """Return the multiplier as a function of the step. The epoch loop applies "plateau", which needs validation."""
    decay = _build_decay(config, step_count, steps_per_epoch)
    if not config.warmup_steps:
        return decay
    return lambda step: jnp.minimum((step + 1) / config.warmup_steps, 1) * decay(step)


def _build_decay(config: Schedule, step_count: int, steps_per_epoch: int) -> optax.Schedule:
    decay_steps = max(1, step_count - config.warmup_steps)
    match config.name:
        case "exponential":
            return optax.exponential_decay(1.0, steps_per_epoch, config.decay, staircase=True)
        case "cosine":
            cosine = optax.cosine_decay_schedule(1.0, decay_steps)
            return lambda step: cosine(jnp.maximum(step - config.warmup_steps, 0))
        case "linear":
            return optax.linear_schedule(1.0, 0.0, decay_steps, config.warmup_steps)
        case "one-cycle":
            return optax.warmup_cosine_decay_schedule(1 / 25, 1.0, int(config.warmup * step_count), step_count)
        case _:
            return config.function or optax.constant_schedule(1.0)
