"""`compare`: a significance test of the difference between two studies."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jaxdigits.errors import UserError, log, make_unknown_name_error
from jaxdigits.runs.run import Run
from jaxdigits.studies.statistics import estimate_fold_difference, estimate_seed_difference
from jaxdigits.studies.study import Study
from jaxdigits.studies.trial import METRIC_SIGNS, format_score

_SPLITS = ("test", "validation")


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`.

    Attributes:
        split: The split that was compared, "test" or "validation".
        metric: "accuracy" or "mae".
        difference: The first study's mean minus the second's.
        interval: The confidence interval of `difference`, at level `1 - alpha`.
        p_value: The two-sided p-value of the null hypothesis that the means are equal.
        alpha: The significance level.
        diverged: The number of diverged members in each study. Each is scored as a failed model.
    """

    split: str
    metric: str
    difference: float
    interval: tuple[float, float]
    p_value: float
    alpha: float
    diverged: tuple[int, int] = (0, 0)

    @property
    def significant(self) -> bool:
        """Whether `p_value` is below `alpha`."""
        return self.p_value < self.alpha

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `jaxdigits compare --json` prints."""
        return asdict(self) | {"significant": self.significant}

    def __repr__(self) -> str:
        better = "first" if METRIC_SIGNS[self.metric] * self.difference < 0 else "second"
        conclusion = f"The {better} is better" if self.significant else "No significant difference"
        difference, low, high = (format_score(self.metric, value) for value in (self.difference, *self.interval))
        estimate = f"{difference} ({100 * (1 - self.alpha):g}% interval {low} to {high}, p = {self.p_value:.2g})"
        return f"{conclusion}: the first's {self.split} {self.metric} minus the second's is {estimate}."


def compare(a: Study, b: Study, *, split: str | None = None, alpha: float = 0.05) -> Comparison:
    """Test whether two studies differ by more than seed variance and the sampling variance of the examples.

    Args:
        a: A study with two or more seeds, or with folds.
        b: A study of the same kind, evaluated on the same examples.
        split: "test" or "validation". Defaults to "test" if both have it. Studies with folds are compared on those.
        alpha: The significance level, which bounds the type I error rate.

    Returns:
        The difference `a - b`, with its confidence interval and p-value.

    Raises:
        UserError: An argument is invalid, or the studies were not evaluated on the same examples.
    """
    if not all(isinstance(each, Study) and len(each.runs) + _count_diverged(each) > 1 for each in (a, b)):
        raise UserError("One run cannot measure seed variance. Compare studies with folds, or with 2 or more seeds.")
    if not 0 < alpha < 1:
        raise UserError(f"alpha must be between 0 and 1, such as 0.05, got alpha={alpha}.")
    split = split or ("test" if a.test and b.test and a.folds is None else "validation")
    if split not in _SPLITS:
        raise make_unknown_name_error("split", split, _SPLITS)
    _require_same_examples(a, b, split)
    diverged = _count_diverged(a), _count_diverged(b)
    if a.folds is None:
        first_scores = _score_examples(a.runs, b.runs, split, diverged[0])
        estimate = estimate_seed_difference(first_scores, _score_examples(b.runs, a.runs, split, diverged[1]))
    else:
        estimate = estimate_fold_difference(_score_out_of_fold(a, b), _score_out_of_fold(b, a), a.folds)
    if any(diverged):
        rule = "Each is scored as a constant predictor, or as the worst finished run if that is worse."
        log.warning("Diverged members: %d in the first study, %d in the second. %s", *diverged, rule)
    interval, p_value = estimate.compute_interval(alpha), estimate.compute_p_value()
    return Comparison(split, a.metric, estimate.value, interval, p_value, alpha, diverged)


def _require_same_examples(a: Study, b: Study, split: str) -> None:
    first, second = getattr(a, split), getattr(b, split)
    if not (first and second) or first.examples < 2:
        raise UserError(f"Both studies need 2 or more {split} examples. Set the recipes' `{split}` fraction.")
    if a.folds is not None and split == "test":
        raise UserError("Studies with folds are compared on their folds. Remove `split`, or use repeat (--seeds).")
    # The fingerprint is of the decoded images, so it depends on these settings.
    is_decoded_alike = (a.recipe.image_size, a.recipe.resize) == (b.recipe.image_size, b.recipe.resize)
    is_same_data = a.data["splits"][split] == b.data["splits"][split] or not is_decoded_alike
    is_same_rows = a.data["rows"][split] == b.data["rows"][split] and np.array_equal(a.folds, b.folds)
    is_same_labels = a.classes == b.classes and np.array_equal(first.targets, second.targets)
    if not (is_same_data and is_same_rows and is_same_labels):
        hint = f"Both need the same data, task, folds, `{split}` fraction and split_seed, and no diverged fold."
        raise UserError(f"The studies were evaluated on different {split} examples. {hint}")


def _count_diverged(study: Study, fold: int | None = None) -> int:
    """Count the diverged trials of the best candidate that hold out `fold`, or all of them."""
    candidate = study.chosen[0].candidate
    return sum(t.error is not None and t.candidate == candidate and fold in (None, t.fold) for t in study.members)


def _score_out_of_fold(study: Study, other: Study) -> np.ndarray:
    """Return the (N,) score of each example, averaged over the seeds of its fold."""
    scores = np.empty(len(study.out_of_fold))
    for fold, runs in study.runs_by_fold.items():
        by_seed = _score_examples(runs, other.runs_by_fold[fold], "validation", _count_diverged(study, fold))
        scores[study.folds == fold] = by_seed.mean(0)
    return scores


def _score_examples(runs: Sequence[Run], other_runs: Sequence[Run], split: str, diverged_count: int) -> np.ndarray:
    """Return (trials, N) of whether each prediction is correct or, in a regression, of its absolute error.

    A diverged trial gets the scores of the best constant predictor, or those of the worst of `runs` and `other_runs`
    if that is worse. So divergence never improves a study's mean.
    """
    task, targets = runs[0].problem.build_task(runs[0].recipe), getattr(runs[0], split).targets
    predictions = [getattr(run, split).predicted for run in (*runs, *other_runs)]
    if task.metric_name == "accuracy":
        scores = np.array([each == targets for each in (*predictions, np.bincount(targets).argmax())], float)
    else:
        scores = np.array([abs(each - targets) for each in (*predictions, np.median(targets))], float)
    worst_index = np.argmax(task.metric_sign * scores.mean(1))
    return scores[[*range(len(runs)), *[worst_index] * diverged_count]]
