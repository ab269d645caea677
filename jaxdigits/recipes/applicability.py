"""Rejecting settings that the user gave but that training would ignore or misread.

A named recipe's own settings may be inapplicable: `image-small` has an `image_size`, and also trains on arrays.
"""

from collections.abc import Iterator

from jaxdigits.errors import UserError
from jaxdigits.optim.optimizers import Optimizer
from jaxdigits.recipes.config import Recipe
from jaxdigits.recipes.presets import RECIPES

_MAX_AVERAGING = 0.9  # typical EMA decays start here


def find_inapplicable_settings(recipe: Recipe, input_shape: tuple[int, ...]) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the error message of each setting that cannot work as its value suggests."""
    default, has_custom_model = Recipe(), "model" in recipe.custom_objects
    conditions = {
        "epochs": recipe.steps and "when steps is set",
        "validate_every": not recipe.steps and "without steps",
        "label_smoothing": recipe.task == "regression" and "with task=regression",
        "regression_loss": recipe.task != "regression" and f"with task={recipe.task}",
        "initialiser": has_custom_model and "on a custom module, whose layers have their own initializers",
        "image_size": len(input_shape) != 3 and "on a table",
        "tta": len(input_shape) != 3 and "on a table",
        "resize": len(input_shape) != 3 and "on a table",
    }
    for key, condition in conditions.items():
        if condition and (value := getattr(recipe, key)) != getattr(default, key):
            yield key, f"{key}={value} has no effect {condition}. Remove {key}."
    if isinstance(recipe.optimizer, Optimizer):
        for key, condition in _find_unused_options(recipe.optimizer, recipe).items():
            yield f"optimizer.{key}", f"optimizer.{key} has no effect {condition}. Remove optimizer.{key}."
    if recipe.averaging >= _MAX_AVERAGING:
        meaning = "It is the fraction of the steps so far that the EMA spans, not a decay."
        hint = "For a decay d at the last of n steps, use 1 / ((1 - d) * n)."
        yield "averaging", f"averaging must be less than {_MAX_AVERAGING}, got {recipe.averaging}. {meaning} {hint}"


def reject_inapplicable_settings(recipe: Recipe, input_shape: tuple[int, ...]) -> None:
    """Raise `UserError` for the first inapplicable setting that the user gave, or for one that cannot run."""
    if (recipe.augment.per_image or recipe.augment.cutmix) and len(input_shape) != 3:
        hint = "Set augment=none, or mixup alone."
        raise UserError(f"Augmentation needs images, but the data is a table with input shape {input_shape}. {hint}")
    for key, message in find_inapplicable_settings(recipe, input_shape):
        if recipe.is_explicit(key):
            raise UserError(message)


def _find_unused_options(optimizer: Optimizer, recipe: Recipe) -> dict[str, str]:
    """Return the condition under which each option is unused, by name."""
    defaults = Optimizer(optimizer.name), RECIPES.get(recipe.name, Recipe()).optimizer
    has_default_rate = optimizer.learning_rate in [getattr(each, "learning_rate", None) for each in defaults]
    lacks_momentum = optimizer.name in Optimizer.applicable_to["momentum"] and not optimizer.momentum
    conditions = {
        "epsilon": optimizer.name == "sgd" and optimizer.epsilon != Optimizer.epsilon and "with optimizer=sgd",
        "nesterov": optimizer.nesterov and lacks_momentum and "without optimizer.momentum",
        "learning_rate": recipe.schedule.function and not has_default_rate and "with an Optax schedule, which sets it",
    }
    return {key: condition for key, condition in conditions.items() if isinstance(condition, str)}
