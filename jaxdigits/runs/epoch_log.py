"""The metrics of each epoch, and the decisions that follow from them: best epoch, plateau and early stopping."""

from dataclasses import dataclass, field, replace

import numpy as np

from jaxdigits.recipes.config import Recipe
from jaxdigits.runs.monitor import Monitor
from jaxdigits.utils.hashing import Arrays

EpochRow = dict[str, float]


@dataclass(frozen=True)
class EpochLog:
    rows: tuple[EpochRow, ...] = ()
    best_epoch: int = 0  # from 1, or 0 without validation
    was_stopped: bool = False  # by a callback
    step_metrics: Arrays = field(default_factory=dict)  # with `log_steps`, one entry for each step

    @property
    def step(self) -> int:
        """The step at which the last epoch ended."""
        return int(self.rows[-1]["step"]) if self.rows else 0

    @property
    def epochs_since_best(self) -> int:
        return len(self.rows) - self.best_epoch if self.best_epoch else 0

    def append_steps(self, metrics: Arrays, end_step: int) -> "EpochLog":
        """Record the steps from `self.step` to `end_step`. Each of `metrics` is indexed by step within the epoch."""
        steps, previous = np.arange(self.step, end_step), self.step_metrics
        parts = {name: [previous.get(name, each[:0]), each[steps % len(each)]] for name, each in metrics.items()}
        return replace(self, step_metrics={name: np.concatenate(each) for name, each in parts.items()})

    def append_epoch(self, row: EpochRow, monitor: Monitor | None) -> "EpochLog":
        """`monitor` is None without validation."""
        rows = (*self.rows, row)
        if monitor is None:
            return replace(self, rows=rows)
        get_key = monitor.compute_sort_key
        is_best = not self.best_epoch or get_key(row) < get_key(rows[self.best_epoch - 1])
        return replace(self, rows=rows, best_epoch=len(rows) if is_best else self.best_epoch)

    def should_reduce_learning_rate(self, recipe: Recipe) -> bool:
        count = self.epochs_since_best
        return recipe.schedule.name == "plateau" and count > 0 and count % recipe.schedule.patience == 0

    def is_complete(self, recipe: Recipe, step_count: int) -> bool:
        should_stop_early = recipe.patience is not None and self.epochs_since_best >= recipe.patience
        return self.step >= step_count or should_stop_early or self.was_stopped
