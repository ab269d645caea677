"""The `Study`: the scores of its trials, their statistics, and the ensemble of their runs."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdigits import plots
from jaxdigits.checkpoint.schema import EVALUATION_KEYS
from jaxdigits.core.compiled_steps import EvalOutputs
from jaxdigits.errors import UserError
from jaxdigits.evaluation.metrics import Evaluation
from jaxdigits.evaluation.predictions import Predictions
from jaxdigits.inference.api import average_outputs
from jaxdigits.runs.run import Ensemble, Run
from jaxdigits.studies.statistics import estimate_fold_mean, estimate_seed_mean
from jaxdigits.studies.trial import Trial, format_score, get_scores, rank_candidates, select_best_trials
from jaxdigits.utils.formatting import TextTable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Study(Ensemble):
    """The result of `repeat`, `cross_validate` or `sweep`. It predicts as an ensemble wherever a `Run` does.

    Attributes:
        runs: The runs that did not diverge; in a sweep, the best candidate's. Statistics and predictions use these.
        members: The record of every trial: its seed, fold, settings, scores and error.
        data: As `Run.data`, plus `rows`, a checksum of the evaluated indices. With folds, its `validation` split is
            all the examples that they partition.
        folds: The (N,) fold of each of those examples, in the data's order. None without cross-validation.
        path: The output directory, if there is one.
        seconds: The time spent on `load`, `compile`, `train` and `evaluate`, and the `total`.
    """

    members: tuple[Trial, ...]
    data: dict[str, Any]
    folds: np.ndarray | None = None
    path: Path | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def chosen(self) -> list[Trial]:
        """The element of `members` for each of `runs`."""
        return select_best_trials(self.members)

    @property
    def best_settings(self) -> dict[str, Any]:
        """The settings of a sweep's best candidate, by dotted key. Empty for other studies."""
        return self.chosen[0].settings

    @property
    def table(self) -> "pd.DataFrame":
        """`members`, with a row for each."""
        import pandas as pd

        table = pd.DataFrame([trial.to_row() for trial in self.members]).set_index("name")
        return table[[*table.columns.drop("error"), "error"]]

    @property
    def split(self) -> str:
        """The split of `scores`: "test" if there is one, else "validation"."""
        return "test" if self.runs[0].test else "validation"

    @property
    def metric(self) -> str:
        """The metric of `scores`: "accuracy" or "mae"."""
        return self.problem.build_task(self.recipe).metric_name

    @property
    def scores(self) -> list[float]:
        """Each run's `metric` on `split`."""
        return get_scores(self.chosen, f"{self.split}_{self.metric}")

    @property
    def mean(self) -> float | None:
        """The mean of `scores`, if there are any."""
        return fmean(self.scores) if self.scores else None

    @property
    def std(self) -> float | None:
        """The sample standard deviation of `scores`, if there are two or more."""
        return stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% confidence interval of `mean`, if there are two or more seeds or folds."""
        return self._compute_interval(self.chosen, f"{self.split}_{self.metric}")

    @cached_property
    def test(self) -> Evaluation | None:
        """The ensemble's evaluation on the test split, if there is one."""
        return _average_evaluations(self.runs, "test")

    @cached_property
    def validation(self) -> Evaluation | None:
        """The ensemble's validation evaluation. With folds it is out-of-fold, and omits a fold that has no run."""
        if self.folds is None:
            return _average_evaluations(self.runs, "validation")
        parts: list[Any] = [_average_evaluations(runs, "validation") for runs in self.runs_by_fold.values()]
        order = np.concatenate([np.flatnonzero(self.folds == fold) for fold in self.runs_by_fold]).argsort()
        arrays = {key: np.concatenate([getattr(part, key) for part in parts])[order] for key in EVALUATION_KEYS}
        return replace(parts[0], **arrays)

    @property
    def ensemble(self) -> Evaluation | None:
        """The evaluation of the runs' averaged outputs on `split`."""
        return self.test or self.validation

    @property
    def runs_by_fold(self) -> dict[int, list[Run]]:
        """The runs that held out each fold. Empty without cross-validation."""
        groups: dict[int, list[Run]] = {}
        for trial, run in zip(self.chosen, self.runs, strict=True):
            if trial.fold is not None:
                groups.setdefault(trial.fold, []).append(run)
        return groups

    @property
    def out_of_fold(self) -> Predictions:
        """For each example in `folds`, the prediction of the runs that held it out."""
        if self.folds is None or self.validation is None:
            raise UserError("This study has no folds. Use cross_validate (--folds).")
        if missing := set(self.folds.tolist()) - self.runs_by_fold.keys():
            raise UserError(f"Fold {min(missing)} diverged, so it has no predictions. Lower optimizer.learning_rate.")
        return Predictions(self.validation.outputs, self.classes)

    def plot(self) -> "Figure":
        """Plot each member's score with the mean and its interval; in a sweep, each candidate's validation scores.

        Returns:
            A Matplotlib figure.

        Raises:
            UserError: The study has neither a validation nor a test split.
        """
        if not self.scores:
            raise UserError("This study has no validation or test scores to plot. Set the recipe's `validation`.")
        key = f"{'validation' if self.best_settings else self.split}_{self.metric}"
        groups = {name: trials for name, trials in self._rank_by_name().items() if get_scores(trials, key)}
        scores = {name: get_scores(trials, key) for name, trials in groups.items()}
        intervals = {name: self._compute_interval(trials, key) for name, trials in groups.items()}
        return plots.spread(scores, intervals, key.replace("_", " "))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `jaxdigits study --json` prints."""
        return {
            "recipe": self.recipe.name,
            "path": self.path and str(self.path),
            "members": len(self.members),
            "diverged": sum(trial.error is not None for trial in self.members),
            "best_settings": self.best_settings or None,
            **{name: getattr(self, name) for name in ("split", "metric", "mean", "std")},
            "interval": self.interval and list(self.interval),
            "ensemble": self.ensemble and self.ensemble.to_dict(),
            "table": [trial.to_row() for trial in self.members],
            "seconds": self.seconds,
        }

    def format_overview(self) -> dict[str, str]:
        """Return the recipe, the member counts, the best settings and the mean scores as text, by label."""
        validation_name = "validation" if self.folds is None else "out-of-fold"
        overview = {
            "Recipe": self.recipe.name,
            "Members": f"{len(self.members):,}, of which the ensemble has {len(self.runs):,}",
            "Diverged": ", ".join(trial.name for trial in self.members if trial.error),
            "Chosen on validation data": self.chosen[0].label,
            f"Mean {validation_name} {self.metric}": self._format_mean(self.chosen, f"validation_{self.metric}"),
            f"Mean test {self.metric}": self._format_mean(self.chosen, f"test_{self.metric}"),
        }
        return {label: text for label, text in overview.items() if text}

    def _compute_interval(self, trials: Sequence[Trial], key: str) -> tuple[float, float] | None:
        samples = scores = get_scores(trials, key)
        if self.folds is not None:  # the seeds of one fold are one sample
            by_fold = (get_scores((t for t in trials if t.fold == fold), key) for fold in np.unique(self.folds))
            samples = [fmean(each) for each in by_fold if each]
        if len(samples) < 2:
            return None
        estimate = estimate_seed_mean(samples) if self.folds is None else estimate_fold_mean(samples)
        low, high = estimate._replace(value=fmean(scores)).compute_interval()
        return max(low, 0.0), min(high, 1.0) if key.endswith("accuracy") else high

    def _format_mean(self, trials: Sequence[Trial], key: str) -> str:
        """Return the mean score under `key`, with its interval if it is the metric. Empty if no trial has one."""
        name, scores = key.partition("_")[2], get_scores(trials, key)
        bounds = self._compute_interval(trials, key) if name == self.metric else None
        suffix = f" (95% interval {' to '.join(format_score(name, bound) for bound in bounds)})" if bounds else ""
        return format_score(name, fmean(scores)) + suffix if scores else ""

    def _rank_by_name(self) -> dict[str, list[Trial]]:
        """Return the trials of each candidate by its display name, best first."""
        groups = rank_candidates(self.members)
        return {f"{g[0].candidate}: {g[0].label}" if g[0].settings else self.recipe.name: g for g in groups}

    def _format_ranking(self) -> list[str]:
        keys = [*filter(None, (f"validation_{self.metric}", self.chosen[0].ranked_by))]
        groups = self._rank_by_name().items()
        rows = [
            [name, *(self._format_mean(trials, key) or _describe_failure(trials) for key in keys)]
            for name, trials in groups
        ]
        return TextTable(["Candidate", *(key.replace("_", " ").capitalize() for key in keys)], rows).format_lines()

    def __repr__(self) -> str:
        lines = [f"{label}: {text}" for label, text in self.format_overview().items()]
        lines += [f"Ensemble, {self.ensemble}"] if self.ensemble else []
        return "\n  ".join(["Study", *lines, *(self._format_ranking() if self.best_settings else [])])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def _describe_failure(trials: Sequence[Trial]) -> str:
    return "diverged" if all(trial.error for trial in trials) else "undefined"


def _average_evaluations(runs: Sequence[Run], split: str) -> Evaluation | None:
    """Return the evaluation of the mean outputs of `runs` on `split`, if they were evaluated on it."""
    if not (evaluations := [evaluation for run in runs if (evaluation := getattr(run, split))]):
        return None
    outputs = (EvalOutputs(each.outputs, {"loss": each.losses}) for each in evaluations)
    predictions, metrics = average_outputs(outputs, runs[0], evaluations[0].targets)
    seen = np.any([each.seen for each in evaluations], axis=0)
    return replace(evaluations[0], outputs=predictions, losses=metrics["loss"], seen=seen)
