"""Decoding, encoding and splitting a data set for a recipe."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxdigits.core.data_spec import DataSpec, Examples, encode_split, get_labels
from jaxdigits.data import Dataset, Split, split_indices
from jaxdigits.errors import UserError
from jaxdigits.handwriting.stroke_statistics import add_stroke_statistics, are_straight_lines
from jaxdigits.preprocessing.input_spec import InputSpec, prepare_inputs, prepare_training_inputs
from jaxdigits.preprocessing.normalization import Scaling, fit_affine
from jaxdigits.recipes.applicability import reject_inapplicable_settings
from jaxdigits.recipes.config import Recipe
from jaxdigits.tasks import Task, build_task, infer_classes


class PreparedSplits(NamedTuple):
    spec: DataSpec
    scaling: Scaling
    train: Examples
    validation: Examples | None
    test: Examples | None


def prepare_splits(recipe: Recipe, data: Dataset, inherited: DataSpec | None = None) -> PreparedSplits:
    """Prepare `data`. A warm start keeps the `inherited` input format and, if they cover the labels, its classes."""
    source = data.splits.get("train") or data.splits.get("all")
    if source is None:
        raise UserError(f"The data has no training split, only {' and '.join(data.splits)}.")
    x, inputs = _decode_inputs(recipe, source, inherited.inputs if inherited else None)
    inputs = add_stroke_statistics(inputs, x)
    reject_inapplicable_settings(recipe, inputs.shape)
    labels = get_labels(source, inputs)
    classes = infer_classes(recipe.task, labels, source.source, inherited.classes if inherited else None)
    task = build_task(recipe.task, classes, recipe.regression_loss)
    y = task.encode_targets(labels, source.source)
    if recipe.augment.european and not (classes == tuple(range(10)) and _resembles_mnist(x, y, inputs)):
        requirement = "digits like MNIST's: the classes 0 to 9, light on black, with a plain line for a 1"
        hint = "Set augment.european=0."
        raise UserError(f"augment.european needs {requirement}. {source.source} is not like that. {hint}")

    provided = {name: each for name, each in data.splits.items() if each is not source and inputs.has_labels(each)}
    fractions = {name: 0 if name in provided else getattr(recipe, name) for name in ("validation", "test")}
    if sum(fractions.values()) >= 1:
        given = f"validation={recipe.validation} and test={recipe.test}"
        raise UserError(f"validation + test must be less than 1, got {given}.")
    train_indices, *held_out = split_indices(y if classes else None, len(y), [*fractions.values()], recipe.split_seed)
    validation, test = (Examples(x, y, indices) if len(indices) else None for indices in held_out)
    validation = encode_split(provided["validation"], inputs, task) if "validation" in provided else validation
    test = encode_split(provided["test"], inputs, task) if "test" in provided else test
    train = Examples(x, y, train_indices)
    if recipe.refit and validation:
        train, validation = _concatenate_examples(train, validation), None
    spec = DataSpec(inputs, classes, len(train.indices))
    return PreparedSplits(spec, fit_scaling(recipe, task, train), train, validation, test)


def fit_scaling(recipe: Recipe, task: Task, train: Examples) -> Scaling:
    x, y, indices = train
    return Scaling(fit_affine(recipe.scaling, x, indices), task.fit_target_scaling(recipe.scaling, y, indices))


def _decode_inputs(recipe: Recipe, source: Split, inherited: InputSpec | None) -> tuple[np.ndarray, InputSpec]:
    """A warm start uses the `inherited` format, with the new target and the image settings that the user gave."""
    resizes_arrays = bool(recipe.image_size) and recipe.is_explicit("image_size")
    if inherited is None:
        return prepare_training_inputs(source, recipe.image_size, recipe.resize, resizes_arrays=resizes_arrays)
    if source.y is not None and not inherited.has_labels(source):
        hint = "Choose another `target`, or train without `init`."
        conflict = "a feature of the run given as `init`, whose model needs that column as an input"
        raise UserError(f"The target {source.target!r} is {conflict}. {hint}")
    inputs = replace(inherited, target=source.target or inherited.target)
    if recipe.is_explicit("resize"):
        inputs = replace(inputs, resize=recipe.resize)
    if resizes_arrays and recipe.image_size and len(inputs.shape) == 3:
        inputs = replace(inputs, shape=(*recipe.image_size, inputs.shape[-1]), resizes_arrays=True)
    return prepare_inputs(source, inputs), inputs


def _resembles_mnist(x: np.ndarray, y: np.ndarray, inputs: InputSpec) -> bool:
    if not (inputs.framing and inputs.framing.light_on_black) or inputs.low < 0:
        return False
    ones = np.flatnonzero(y == 1)
    return len(ones) > 0 and are_straight_lines(x[ones[:: len(ones) // 64 + 1]])


def _concatenate_examples(first: Examples, second: Examples) -> Examples:
    if second.x is first.x:
        return first._replace(indices=np.union1d(first.indices, second.indices))
    indices = np.concatenate([first.indices, len(first.x) + second.indices])
    return Examples(np.concatenate([first.x, second.x]), np.concatenate([first.y, second.y]), indices)
