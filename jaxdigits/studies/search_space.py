"""Expanding a sweep's search space into candidates, by grid search or random search."""

import math
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np

from jaxdigits.errors import UserError
from jaxdigits.recipes.config import Recipe

Settings = dict[str, Any]

MAX_TRIALS = 10_000
_FIXED_SETTINGS = ("seed", "split_seed", "validation", "test", "refit", "task")


def generate_candidates(space: Mapping[str, Any], count: int | None, seed: int) -> list[Settings]:
    """Return `count` random configurations of `space`, or its whole grid. A grid is sampled without replacement."""
    if not space or not isinstance(space, Mapping):
        raise UserError('A sweep needs settings to vary, such as {"optimizer.learning_rate": [0.001, 0.01]}.')
    if count is not None and count < 1:
        raise UserError(f"trials must be at least 1, got trials={count}.")
    axes, rng = [_validate_axis(key, values) for key, values in space.items()], np.random.default_rng(seed)
    if all(isinstance(axis, list) for axis in axes):
        size = math.prod(shape := [len(axis) for axis in axes])
        check_trial_count(count := min(size, count or size))
        flat_indices = np.arange(size) if count == size else rng.choice(size, count, replace=False)
        points = [[*map(getitem, axes, index)] for index in np.transpose(np.unravel_index(flat_indices, shape))]
    elif count is None:
        raise UserError("A space with a distribution has no grid. Set `trials` to the number of candidates to sample.")
    else:
        check_trial_count(count)
        points = [[_sample_value(axis, rng) for axis in axes] for _ in range(count)]
    return [dict(zip(space, map(_convert_numpy_value, point), strict=True)) for point in points]


def check_trial_count(count: int) -> None:
    if count > MAX_TRIALS:
        hint = "Use fewer seeds or folds, or sample the grid with `trials` (--trials)."
        raise UserError(f"This study would train {count:,} members or more, and the limit is {MAX_TRIALS:,}. {hint}")


def encode_settings(settings: Settings, recipe: Recipe) -> Settings:
    """Return `settings` as JSON data. `recipe` has them applied, and supplies the form of those that are objects."""

    def get_child(node: Any, name: str) -> Any:
        return node[int(name) if isinstance(node, list) else name]

    objects = [key for key, value in settings.items() if not isinstance(value, str | int | float | None)]
    return settings | {key: reduce(get_child, key.split("."), recipe.to_dict()) for key in objects}


def _validate_axis(key: str, values: Any) -> Any:
    if key in _FIXED_SETTINGS:
        hint = "Use `seeds` (--seeds)" if key == "seed" else "Set it in the recipe"
        raise UserError(f"A sweep cannot vary {key}: the candidates' scores would not be comparable. {hint}.")
    if hasattr(values, "rvs"):
        return values
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (axis := list(values)):
        raise UserError(f"To sweep {key}, pass a list of values or a SciPy distribution, got {values!r}.")
    return axis


def _sample_value(axis: Any, rng: np.random.Generator) -> Any:
    return axis[rng.integers(len(axis))] if isinstance(axis, list) else axis.rvs(random_state=rng)


def _convert_numpy_value(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
