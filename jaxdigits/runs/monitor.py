"""The metric that a recipe's `monitor` names, and the metrics that the host computes over a whole split."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdigits.core.objective import CUSTOM_LOSS_COLUMN
from jaxdigits.core.prepare_data import PreparedSplits
from jaxdigits.data import Classes
from jaxdigits.errors import UserError, make_unknown_name_error
from jaxdigits.evaluation.metrics import make_evaluation
from jaxdigits.recipes.config import Recipe
from jaxdigits.recipes.custom_objects import Metric
from jaxdigits.tasks import build_task

# Attributes of `Evaluation`. Higher is better for those of a classification, and lower for those of a regression.
_CLASSIFICATION_METRICS = ("macro_f1", "balanced_accuracy", "auc")
_REGRESSION_METRICS = ("mse", "rmse", "median_absolute_error")
_TOP_K_PATTERN = re.compile(r"top_([1-9][0-9]*)_accuracy")
_MAX_PROBE_EXAMPLES = 1024


class Monitor(NamedTuple):
    """What ranks epochs. Both names are history columns, without the prefix `validation_`."""

    name: str
    sign: int  # 1 if lower is better, -1 if higher is
    loss_name: str  # breaks ties

    def compute_sort_key(self, row: Mapping[str, float]) -> tuple[float, float]:
        """Return a key that is lower for a better epoch. An undefined value ranks last."""
        value = self.sign * row[f"validation_{self.name}"]
        return math.inf if math.isnan(value) else value, row[f"validation_{self.loss_name}"]


def resolve_monitor(recipe: Recipe, classes: Classes | None, targets: np.ndarray) -> Monitor:
    """Return the meaning of `recipe.monitor` for data with these `classes` and `targets`, or raise `UserError`."""
    task, name = build_task(recipe.task, classes, recipe.regression_loss), recipe.monitor
    loss_name = CUSTOM_LOSS_COLUMN if recipe.loss else "loss"
    if name in ("loss", loss_name):
        return Monitor(loss_name, 1, loss_name)
    if name in ("score", task.metric_name):
        return Monitor(task.metric_name, task.metric_sign, loss_name)
    if metric := _select_split_metrics(recipe, classes).get(name):
        return Monitor(name, -1 if metric.higher_is_better else 1, loss_name)
    if function := (recipe.metrics or {}).get(name):
        return Monitor(name, _infer_sign(name, function, task.output_dim, classes, targets), loss_name)
    built_in = (*_CLASSIFICATION_METRICS, "top_K_accuracy") if classes else _REGRESSION_METRICS
    names = ["loss", "score", task.metric_name, *built_in, *(recipe.metrics or ())]
    if name in ("accuracy", "mae", *_CLASSIFICATION_METRICS, *_REGRESSION_METRICS) or _TOP_K_PATTERN.fullmatch(name):
        subject = f"task={recipe.task}" + (f" with {len(classes):,} classes" if classes else "")
        raise UserError(f"monitor={name} does not apply to {subject}. Choose from: {', '.join(names)}.")
    raise UserError(f"{make_unknown_name_error('monitor', name, names)} For a custom metric, pass it in `metrics`.")


def compute_split_metrics(
    recipe: Recipe, classes: Classes | None, targets: np.ndarray, outputs: np.ndarray
) -> dict[str, float]:
    """Return each `Metric` of `recipe`, and a built-in whole-split `monitor`, by name. An undefined one is NaN."""
    values = {}
    for name, metric in _select_split_metrics(recipe, classes).items():
        value = _call_metric(name, metric, targets.copy(), outputs.copy())  # the function may modify its arguments
        if value.shape:
            hint = "Pass a per-example function without jd.Metric."
            raise UserError(f"The metric {name!r} must return one number, got shape {value.shape}. {hint}")
        values[name] = float(value)
    return values


def validate_metrics(recipe: Recipe, prepared: PreparedSplits, *, has_folds: bool = False) -> Monitor:
    """Return the monitor, or raise `UserError` if it or a `Metric`, called on random outputs, fails on `prepared`."""
    classes, (_, y, indices) = prepared.spec.classes, prepared.validation or prepared.train
    if recipe.refit and not has_folds:  # nothing is validated, and a loaded recipe lacks its custom metrics
        recipe = replace(recipe, monitor="loss")
    monitor = resolve_monitor(recipe, classes, targets := y[indices])
    if not (prepared.validation or has_folds or recipe.monitor in ("loss", "score")):
        raise UserError(f"monitor={recipe.monitor} needs validation examples, and there are none. Set `validation`.")
    if _select_split_metrics(recipe, classes):
        rng = np.random.default_rng(0)
        outputs = rng.dirichlet(np.ones(len(classes)), len(targets)) if classes else rng.permutation(targets)
        values = compute_split_metrics(recipe, classes, targets, outputs.astype(np.float32))
        if monitor.name not in (recipe.metrics or ()) and math.isnan(values.get(monitor.name, 0)):
            raise UserError(f"monitor={monitor.name} is undefined, since all validation examples have the same class.")
    return monitor


def _select_split_metrics(recipe: Recipe, classes: Classes | None) -> dict[str, Metric]:
    """A custom metric hides the built-in one of the same name."""
    metrics = dict(recipe.metrics or {})
    top_k = _TOP_K_PATTERN.fullmatch(name := recipe.monitor)
    is_top_k = top_k and int(top_k[1]) < len(classes or ())
    if is_top_k or name in (_CLASSIFICATION_METRICS if classes else _REGRESSION_METRICS):
        metrics.setdefault(name, Metric(partial(_compute_built_in, name, classes), higher_is_better=bool(classes)))
    return {name: metric for name, metric in metrics.items() if isinstance(metric, Metric)}


def _compute_built_in(name: str, classes: Classes | None, targets: np.ndarray, outputs: np.ndarray) -> float | None:
    zeros = np.zeros(len(targets))
    evaluation = make_evaluation(outputs, targets, zeros, classes=classes, split="validation", seen=zeros)
    top_k = _TOP_K_PATTERN.fullmatch(name)
    return evaluation.top_k_accuracy(int(top_k[1])) if top_k else getattr(evaluation, name)


def _infer_sign(
    name: str, function: Callable[..., object], output_dim: int, classes: Classes | None, targets: np.ndarray
) -> int:
    """Return 1 if the per-example `function` is lower for correct outputs than for wrong ones, and -1 if higher."""
    y = np.unique(targets)
    y = y[:: math.ceil(len(y) / _MAX_PROBE_EXAMPLES)]
    if classes is None:
        correct, *wrong = (y + factor * (targets.std() or 1) for factor in (0, -100, -0.5, 0.5, 100))
    elif output_dim == 1:
        correct, *wrong = 16.0 * y - 8, 8 - 16.0 * y
    else:  # the same logits in another order, with the true class first or last
        logits, offsets = np.r_[8, np.linspace(0, -8, output_dim - 1)], np.arange(output_dim) - y[:, None]
        correct, *wrong = logits[offsets % output_dim], logits[(offsets - 1) % output_dim]
    expected, *actual = (_call_metric(name, function, jnp.float32(each), jnp.asarray(y)) for each in (correct, *wrong))
    hint = "Pass a function of the whole split as jd.Metric(function, higher_is_better=...)."
    if expected.shape != y.shape:
        raise UserError(f"The metric {name!r} must return a value for each example, got shape {expected.shape}. {hint}")
    tolerance = 1e-4 * abs(np.nan_to_num(expected, posinf=0, neginf=0))
    is_lower, is_higher = (np.any(sign * np.array(actual) > sign * expected + tolerance) for sign in (1, -1))
    if is_lower == is_higher:
        reason = "it is neither consistently higher nor consistently lower for correct outputs than for wrong ones"
        raise UserError(f"Cannot rank by monitor={name}: {reason}. {hint}")
    return 1 if is_lower else -1


def _call_metric(name: str, function: Callable[..., object], *arguments: object) -> np.ndarray:
    try:
        return np.asarray(function(*arguments), np.float64)
    except Exception as error:
        shapes = " and ".join(str(np.shape(each)) for each in arguments)  # type: ignore[arg-type]
        raise UserError(f"The metric {name!r} failed on arguments of shapes {shapes}: {error!r}") from error
