"""Stratified k-fold assignment, and the training splits of each fold."""

from dataclasses import replace
from numbers import Integral

import numpy as np

from jaxdigits.core.data_spec import Examples
from jaxdigits.core.prepare_data import PreparedSplits, fit_scaling
from jaxdigits.data import split_indices
from jaxdigits.errors import UserError
from jaxdigits.recipes.config import Recipe


def get_foldable_examples(prepared: PreparedSplits) -> Examples:
    """Return the examples that folds partition: the training split, and a validation split that was taken from it."""
    train, validation = prepared.train, prepared.validation
    if validation and validation.x is train.x:
        return train._replace(indices=np.union1d(train.indices, validation.indices))
    return train


def assign_folds(prepared: PreparedSplits, fold_count: int, seed: int) -> np.ndarray:
    """Return the fold of each foldable example: round-robin, after a shuffle and a stable sort by class."""
    _, y, indices = get_foldable_examples(prepared)
    if not (isinstance(fold_count, Integral) and 2 <= fold_count <= len(indices)):
        raise UserError(f"folds must be from 2 to {len(indices):,}, the number of examples, got folds={fold_count}.")
    order = np.random.default_rng(seed).permutation(len(indices))
    if prepared.spec.classes:
        order = order[y[indices][order].argsort(kind="stable")]
    return order.argsort() % fold_count


def hold_out_fold(recipe: Recipe, prepared: PreparedSplits, is_held_out: np.ndarray) -> PreparedSplits:
    """Return the splits without a fold, so that it affects neither the normalization nor the choice of epoch."""
    examples, validation = get_foldable_examples(prepared), prepared.validation
    indices = examples.indices[~is_held_out]
    if validation and validation.x is examples.x:
        labels = examples.y[indices] if prepared.spec.classes else None
        train_part, validation_part = split_indices(labels, len(indices), [recipe.validation], recipe.split_seed)
        validation = examples._replace(indices=indices[validation_part]) if len(validation_part) else None
        indices = indices[train_part]
    train, spec = examples._replace(indices=indices), replace(prepared.spec, example_count=len(indices))
    return PreparedSplits(spec, fit_scaling(recipe, spec.build_task(recipe), train), train, validation, prepared.test)
