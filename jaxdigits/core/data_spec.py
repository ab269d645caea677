"""What the training data decides about a model, and examples in the form that the model takes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxdigits.data import Classes, ImageFiles, Split
from jaxdigits.errors import UserError
from jaxdigits.handwriting.stroke_statistics import reject_paper_images
from jaxdigits.preprocessing.input_spec import InputSpec, prepare_inputs
from jaxdigits.recipes.config import Recipe
from jaxdigits.tasks import Task, build_task


@dataclass(frozen=True)
class DataSpec:
    """The properties of the training data that a model depends on.

    Attributes:
        inputs: The format of one example.
        classes: The class names, in the order of the outputs. None for a regression.
        example_count: The number of training examples.
    """

    inputs: InputSpec
    classes: Classes | None
    example_count: int

    def build_task(self, recipe: Recipe) -> Task:
        """Return the task of `recipe` for these classes."""
        return build_task(recipe.task, self.classes, recipe.regression_loss)


class Examples(NamedTuple):
    """The examples `x[indices]` with targets `y[indices]`. Splits of one array share it, and differ in `indices`."""

    x: np.ndarray
    y: np.ndarray
    indices: np.ndarray


def make_default_spec(recipe: Recipe, example_count: int = 1) -> DataSpec:
    """Return the specification that `recipe` assumes when there is no data."""
    classes = None if recipe.task == "regression" else tuple(range(recipe.usual_classes))
    return DataSpec(InputSpec(recipe.usual_shape), classes, example_count)


def encode_inputs(split: Split, inputs: InputSpec) -> np.ndarray:
    x = prepare_inputs(split, inputs)
    reject_paper_images(split, x, inputs)
    return x


def encode_split(split: Split, inputs: InputSpec, task: Task) -> Examples:
    y = task.encode_targets(get_labels(split, inputs), split.source)
    return Examples(encode_inputs(split, inputs), y, np.arange(len(y)))


def get_labels(split: Split, inputs: InputSpec) -> np.ndarray:
    """Return the labels of `split`, or raise `UserError` if it has none."""
    if split.y is not None and inputs.has_labels(split):
        return split.y
    if isinstance(split.x, ImageFiles):
        hint = "Put the images in one directory for each class."
    elif inputs.target:
        hint = f"Add the column {inputs.target!r}, or name another with `target` (--target)."
    else:
        hint = "In a table, name their column with `target` (--target). Pass arrays as Dataset(x, y)."
    raise UserError(f"{split.source} has no labels. {hint}")
