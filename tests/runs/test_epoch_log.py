import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.runs.epoch_log import EpochLog
from jaxdigits.runs.monitor import resolve_monitor


def generate_logs(recipe, losses, **metrics):
    """Yield the log after each epoch of 10 steps, given the validation metrics."""
    log, monitor = EpochLog(), resolve_monitor(recipe, None if recipe.task == "regression" else (0, 1), np.arange(2))
    for index, loss in enumerate(losses):
        row = {f"validation_{name}": values[index] for name, values in metrics.items()}
        log = log.append_epoch({"step": 10 * index + 10, "validation_loss": loss, **row}, monitor)
        yield log


def test_best_epoch_is_first_of_ties():
    assert [log.best_epoch for log in generate_logs(jd.Recipe(), [3, 2, 2, 4, 1])] == [1, 2, 2, 2, 5]


@pytest.mark.parametrize(
    ("task", "losses", "metrics", "expected"),
    [
        ("multiclass", [1, 3, 2, 0], {"accuracy": [0.5, 0.6, 0.6, 0.1]}, [1, 2, 3, 3]),
        ("regression", [1, 2, 0], {"mae": [5, 4, 6]}, [1, 2, 2]),
    ],
)
def test_monitor_score_ranks_by_metric_then_loss(task, losses, metrics, expected):
    logs = generate_logs(jd.Recipe(task=task, monitor="score"), losses, **metrics)
    assert [log.best_epoch for log in logs] == expected


def test_undefined_monitor_ranks_last():
    logs = generate_logs(jd.Recipe(monitor="auc"), [2, 1, 3, 0], auc=[np.nan, np.nan, 0.1, np.nan])
    assert [log.best_epoch for log in logs] == [1, 2, 3, 3]


def test_log_is_complete_after_patience_epochs_without_improvement():
    recipe = jd.Recipe(patience=2)
    assert [log.is_complete(recipe, 99) for log in generate_logs(recipe, [2, 3, 1, 3, 3])] == [False] * 4 + [True]


def test_log_is_complete_at_step_count():
    recipe = jd.Recipe(patience=2)
    assert [log.is_complete(recipe, 20) for log in generate_logs(recipe, [2, 1])] == [False, True]


def test_plateau_reduces_learning_rate_every_patience_epochs():
    recipe = jd.Recipe(schedule=jd.Schedule("plateau", patience=2))
    logs = generate_logs(recipe, [1, 2, 2, 2, 2, 0, 2])
    assert [len(log.rows) for log in logs if log.should_reduce_learning_rate(recipe)] == [3, 5]
