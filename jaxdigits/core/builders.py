"""Building the model, the step counts and the training step that a recipe describes."""

import math
from typing import Any, NamedTuple

import flax.linen as nn

from jaxdigits.backends import BackendName
from jaxdigits.core.objective import Objective
from jaxdigits.core.train_step import TrainStep
from jaxdigits.layers import Dense, Shape
from jaxdigits.layers.linen import contains_linen_layer
from jaxdigits.models.function_adapter import FunctionModel, FunctionPair
from jaxdigits.models.linen_adapter import LinenModel
from jaxdigits.models.mixed import MixedModel, MixedNetwork
from jaxdigits.models.protocol import Model
from jaxdigits.models.sequential import Network, SequentialModel
from jaxdigits.optim.loss_scaling import with_loss_scaling
from jaxdigits.optim.optimizers import Optimizer, build_optimizer
from jaxdigits.optim.schedules import build_schedule
from jaxdigits.recipes.config import Recipe


class StepCounts(NamedTuple):
    per_pass: int  # over the training examples
    per_epoch: int  # between validations
    total: int


def compute_step_counts(recipe: Recipe, example_count: int) -> StepCounts:
    per_pass = math.ceil(example_count / recipe.batch_size)
    per_epoch = (recipe.steps and recipe.validate_every) or per_pass
    return StepCounts(per_pass, per_epoch, recipe.steps or recipe.epochs * per_pass)


def build_model(recipe: Recipe, input_shape: Shape, output_dim: int, backend: BackendName = "native") -> Model:
    """Adapt the recipe's custom model, or join its backbone, its hidden layers and an output layer."""
    source: Any = recipe.model
    if isinstance(source, nn.Module):
        return LinenModel(source, input_shape, recipe.compute_dtype)
    if isinstance(source, FunctionPair):
        return FunctionModel(source, input_shape, recipe.compute_dtype)
    if callable(source):
        from jaxdigits.models.nnx_adapter import NnxModel  # importing NNX is slow

        return NnxModel(source, input_shape, recipe.compute_dtype)
    backbone = recipe.backbone.layers if recipe.backbone else ()
    layers = *backbone, *source, Dense(output_dim, "none")
    if contains_linen_layer(layers):
        return MixedModel(MixedNetwork(layers, recipe.initialiser), input_shape, recipe.compute_dtype)
    network = Network(layers, recipe.initialiser, backend, recipe.compute_dtype, pretrained=len(backbone))
    return SequentialModel(network, input_shape, recipe.has_frozen_backbone)


def build_train_step(recipe: Recipe, model: Model, objective: Objective, step_counts: StepCounts) -> TrainStep:
    multipliers = dict.fromkeys(model.backbone_layers, recipe.backbone.rate) if recipe.backbone else {}
    optimizer = build_optimizer(recipe.optimizer, multipliers)
    if recipe.compute_dtype == "float16":
        optimizer = with_loss_scaling(optimizer)
    schedule = build_schedule(recipe.schedule, step_counts.total, step_counts.per_epoch)
    reports_learning_rate = isinstance(recipe.optimizer, Optimizer)  # a custom transformation hides its own
    names = *objective.metric_names, *["learning_rate"] * reports_learning_rate, *["gradient_norm"] * recipe.log_steps
    return TrainStep(model, objective, optimizer, schedule, recipe.augment, recipe.averaging, names)
