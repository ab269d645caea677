"""The record of one trial, and the ranking of a sweep's candidates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean
from typing import Any, Self

from jaxdigits.core.objective import CUSTOM_LOSS_COLUMN
from jaxdigits.runs.monitor import Monitor, compute_split_metrics
from jaxdigits.runs.run import Run
from jaxdigits.tasks import Multiclass, Regression
from jaxdigits.utils.formatting import format_number, format_percent

METRIC_SIGNS = {task.metric_name: task.metric_sign for task in (Multiclass, Regression)}


@dataclass(frozen=True)
class Trial:
    """One run of a study, as an element of `Study.members`.

    Attributes:
        seed: The seed of the run.
        fold: The fold that it holds out, in a cross-validation.
        candidate: The index of its `settings`, in a sweep.
        settings: The swept settings, by dotted key.
        scores: Its losses and metrics, under keys such as `validation_accuracy` and `test_loss`.
        weights_sha256: The checksum of its weights, unless it diverged.
        error: The error message, if it diverged.
        ranked_by: The key in `scores` by which a sweep ranks it. None ranks by the task's metric.
        higher_is_better: The direction of `ranked_by`.
    """

    seed: int
    fold: int | None = None
    candidate: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    weights_sha256: str | None = None
    error: str | None = None
    ranked_by: str | None = None
    higher_is_better: bool = False

    @property
    def name(self) -> str:
        """The name of its run directory, such as `fold-1-seed-0`."""
        return "-".join(f"{key}-{value}" for key, value in self._get_coordinates().items())

    @property
    def label(self) -> str:
        """Its settings, in the syntax of `--set`."""
        return " ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in self.settings.items())

    def with_outcome(
        self, run: Run | Exception, monitor: Monitor, fold_metrics: Mapping[str, float], *, may_rank_by_monitor: bool
    ) -> Self:
        """Return a copy with the scores of `run`, or with the error that ended it.

        `fold_metrics` has the mean of each per-example metric on its fold, which an `Evaluation` does not keep.
        """
        if isinstance(run, Exception):
            return replace(self, error=str(run))
        scores: dict[str, float] = {}
        for each in filter(None, (run.validation, run.test)):
            values = {name: getattr(each, name) for name in (get_metric_name(run), "loss")}
            values |= compute_split_metrics(run.recipe, run.classes, each.targets, each.outputs)
            scores |= {f"{each.split}_{name}": value for name, value in values.items()}
        key = f"validation_{monitor.name}"
        if monitor.name in fold_metrics and monitor.name != CUSTOM_LOSS_COLUMN:
            scores.setdefault(key, fold_metrics[monitor.name])
        elif run.best_epoch:
            scores.setdefault(key, run.epoch_log.rows[run.best_epoch - 1 if run.recipe.keep_best else -1][key])
        elif monitor.name == CUSTOM_LOSS_COLUMN:  # only the history records it
            key = "validation_loss"
        scores = {name: value for name, value in scores.items() if not math.isnan(value)}
        trial = replace(self, scores=scores, weights_sha256=run.weights_sha256)
        is_ranked = may_rank_by_monitor and monitor.name != get_metric_name(run) and self._has_common_monitor(run)
        return replace(trial, ranked_by=key, higher_is_better=monitor.sign < 0) if is_ranked else trial

    def to_row(self) -> dict[str, Any]:
        """Return its row of `Study.table`."""
        return {"name": self.name} | self._get_coordinates() | self.settings | self.scores | {"error": self.error}

    def _get_coordinates(self) -> dict[str, int]:
        coordinates = {"candidate": self.candidate, "fold": self.fold, "seed": self.seed}
        return {key: value for key, value in coordinates.items() if value is not None}

    def _has_common_monitor(self, run: Run) -> bool:
        """Return whether this is a sweep whose candidates all monitor the same metric, on the same scale."""
        recipe, keys = run.recipe, {"monitor"}
        if recipe.monitor in ("loss", CUSTOM_LOSS_COLUMN):
            keys |= {"loss", "regression_loss", "scaling"} if recipe.task == "regression" else {"loss"}
        elif recipe.monitor in (recipe.metrics or ()):
            keys.add("metrics")
        return bool(self.settings) and keys.isdisjoint(self.settings)


def get_metric_name(run: Run) -> str:
    return run.problem.build_task(run.recipe).metric_name


def format_score(metric: str, value: float) -> str:
    return format_percent(value) if metric == "accuracy" else format_number(value)


def get_scores(trials: Iterable[Trial], key: str | None) -> list[float]:
    """Return the score under `key` of each trial that has one."""
    return [trial.scores[key] for trial in trials if key in trial.scores]


def rank_candidates(trials: Iterable[Trial]) -> list[list[Trial]]:
    """Group consecutive `trials` by candidate, and sort the groups by validation score, best first."""
    return sorted((list(group) for _, group in groupby(trials, lambda trial: trial.candidate)), key=_compute_sort_key)


def select_best_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials of the best candidate, except those that diverged."""
    return [trial for trial in rank_candidates(trials)[0] if trial.error is None]


def _compute_sort_key(trials: Sequence[Trial]) -> list[float]:
    """Order by the number of diverged trials and of those with an undefined monitor, then by each mean score."""
    ranked = [trial for trial in trials if trial.ranked_by]
    key, sign = (ranked[0].ranked_by, -1 if ranked[0].higher_is_better else 1) if ranked else (None, 1)
    criteria = [(key, sign), *((f"validation_{name}", sign) for name, sign in (METRIC_SIGNS | {"loss": 1}).items())]
    failure_counts = sum(trial.error is not None for trial in trials), len(ranked) - len(get_scores(ranked, key))
    return [*failure_counts, *(sign * fmean(get_scores(trials, key) or [0]) for key, sign in criteria)]
