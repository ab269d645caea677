"""The named recipes, and finding a recipe by name or in a TOML file."""

import math
import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from jaxdigits.augmentation.config import Augment
from jaxdigits.errors import UserError, make_unknown_name_error
from jaxdigits.layers import BatchNorm, Conv, Dense, Dropout, Flatten, GlobalPool, Pool
from jaxdigits.models.resnet import Backbone
from jaxdigits.optim.optimizers import Optimizer
from jaxdigits.optim.schedules import Schedule
from jaxdigits.recipes.config import AllRecipeSettings, Recipe
from jaxdigits.utils.filesystem import PathLike

_COSINE = Schedule("cosine")
_NORM = BatchNorm(activation="relu", epsilon=1e-5)


def _build_linear_conv(filters: int, size: int = 3) -> Conv:
    """Return a convolution without bias or activation, which the BatchNorm after it provides."""
    return Conv(filters, size, padding="same", activation="none", bias=False)


_MNIST_CNN = Recipe(
    "mnist-cnn",
    (Conv(32), Conv(32), Pool(), Conv(64), Conv(64), Pool(), Dense(512)),
    schedule=Schedule("exponential", decay=0.7),
    epochs=8,
    monitor="score",
)
_MNIST_CNN_AUG = replace(
    _MNIST_CNN,
    name="mnist-cnn-aug",
    augment=Augment(rotation_degrees=8, shift=0.08, shear_degrees=math.degrees(0.3), zoom=0.08),
    schedule=_COSINE,
    epochs=12,
)

# fmt: off
_PHOTOS_TRANSFER = Recipe(
    "photos-transfer",
    backbone=Backbone(), scaling="imagenet", label_smoothing=0.1,
    optimizer=Optimizer(learning_rate=0.01, weight_decay=3e-3), schedule=_COSINE,
    steps=1000, validate_every=100, validation=0.2, keep_best=False,
    image_size=(224, 224), usual_shape=(224, 224, 3), usual_classes=2,
)
_IMAGE_SMALL = Recipe(
    "image-small",
    (
        _build_linear_conv(32, 5), Pool(), _NORM,
        _build_linear_conv(64), _NORM, _build_linear_conv(64), Pool(), _NORM,
        _build_linear_conv(128), Pool(), _NORM, _build_linear_conv(128), _NORM, GlobalPool(),
    ),
    label_smoothing=0.1, optimizer=Optimizer("muon", 0.01, weight_decay=0.05),
    schedule=Schedule("one-cycle", warmup=0.1),
    augment=Augment(rotation_degrees=12, shift=0.08, shear_degrees=10, zoom=0.12),
    batch_size=128, steps=2500, validate_every=250, keep_best=False, image_size=(32, 32),
)
_RECIPES = (
    _IMAGE_SMALL,
    replace(
        _IMAGE_SMALL,
        name="mnist-best",
        augment=replace(_IMAGE_SMALL.augment, elastic=0.04, cutout=0.25),
        epochs=18, steps=None, validate_every=None, validation=0.02, image_size=None,
    ),
    Recipe(
        "mnist-fast",
        (Conv(16, 6, stride=2), Conv(32), Pool(), BatchNorm(), Dense(128), BatchNorm()),
        label_smoothing=0.1, optimizer=Optimizer(learning_rate=0.02, betas=(0.7, 0.9)), schedule=Schedule("one-cycle"),
        batch_size=128, steps=560, validation=0.02, keep_best=False,
    ),
    Recipe("mnist-linear", optimizer=Optimizer("rmsprop"), epochs=3),
    Recipe("mnist-mlp", (Dense(512),), schedule=_COSINE, monitor="score"),
    _MNIST_CNN,
    _MNIST_CNN_AUG,
    replace(
        _MNIST_CNN_AUG,
        name="mnist-cnn-bn",
        model=(
            Conv(32), BatchNorm(), Conv(32), Pool(), BatchNorm(),
            Conv(64), BatchNorm(), Conv(64), Pool(), Flatten(), BatchNorm(),
            Dense(512), BatchNorm(),
        ),
    ),
    Recipe(
        "mnist-robust",
        (
            Conv(32, 5, activation="none"), Pool(), _NORM,
            Conv(64, activation="none"), _NORM, Conv(64, activation="none"), Pool(), _NORM,
            Conv(128, 4, activation="none"), _NORM,
        ),
        label_smoothing=0.1, optimizer=Optimizer("muon", 0.01, weight_decay=0.05),
        schedule=Schedule("one-cycle", warmup=0.1),
        augment=Augment(
            rotation_degrees=10, shift=0.06, shear_degrees=18, zoom=0.18, elastic=0.07, cutout=0.3,
            pen=0.6, european=0.5,
        ),
        batch_size=128, epochs=12, validation=0.02, keep_best=False,
    ),
    Recipe(
        "mnist-wide-cnn",
        (Conv(64, 5), Conv(128, 5), Pool(), Dropout(0.25), Dense(128), Dropout(0.25)),
        scaling="unit", optimizer=Optimizer("adadelta", 1.0), batch_size=132, epochs=16, monitor="score",
    ),
    Recipe(
        "kannada-cnn",
        (
            Conv(32, padding="same"), Pool(), BatchNorm(),
            Conv(64, padding="same"), Pool(), BatchNorm(),
            Dense(64), BatchNorm(),
        ),
        scaling="unit", optimizer=Optimizer(epsilon=1e-8), epochs=20, validation=0.2,
    ),
    Recipe(
        "cats-dogs",
        (Conv(32), Pool(), Conv(64), Pool(), Conv(128), Pool(), Conv(128), Pool(), Dropout(0.5), Dense(512)),
        task="binary", scaling="unit", optimizer=Optimizer("rmsprop"),
        augment=Augment(rotation_degrees=40, shift=0.2, shear_degrees=0.2, zoom=0.2, flip_horizontal=True),
        batch_size=32, steps=10_000, validate_every=100, validation=0.2, monitor="score",
        image_size=(150, 150), usual_shape=(150, 150, 3), usual_classes=2,
    ),
    _PHOTOS_TRANSFER,
    replace(
        _PHOTOS_TRANSFER,
        name="photos-finetune",
        backbone=Backbone(rate=0.03), optimizer=Optimizer(learning_rate=3e-3), schedule=Schedule("one-cycle"),
        batch_size=32, epochs=4, steps=None, validate_every=None,
    ),
    Recipe(
        "points-mlp",
        (Dense(50, "tanh"),),
        initialiser="pytorch", optimizer=Optimizer("sgd", 0.1), batch_size=50, epochs=1000, validation=0.2,
        usual_shape=(2,), usual_classes=3,
    ),
    Recipe(
        "tiny-cnn",
        (Conv(1), Pool()),
        initialiser="pytorch", task="binary", optimizer=Optimizer("sgd", 0.1), batch_size=20, validation=0.2,
        usual_shape=(6, 6, 1), usual_classes=2,
    ),
    Recipe(
        "sine-mlp",
        (Dense(40, "sigmoid"),),
        task="regression", regression_loss="mae", scaling="none", optimizer=Optimizer(learning_rate=0.01),
        batch_size=100, epochs=800, validation=0.2, test=0.2, usual_shape=(1,), usual_classes=1,
    ),
)
# fmt: on

RECIPES = {recipe.name: recipe.with_explicit_settings(()) for recipe in _RECIPES}


def recipe(source: Recipe | PathLike, /, **changes: Unpack[AllRecipeSettings]) -> Recipe:
    """Look up or read a recipe, and apply `changes`.

    Args:
        source: A key of `RECIPES`, the path of a TOML file, or a `Recipe`.
        **changes: Settings, as for `Recipe.replace`.

    Returns:
        The validated recipe.

    Raises:
        UserError: The name is unknown, the file cannot be read, or a setting is invalid.
    """
    if isinstance(source, Recipe):
        return source.replace(changes)
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"recipe must be a name, a TOML file or a Recipe, got a {type(source).__name__}.")
    path = Path(source)
    return (_read_toml(path) if path.suffix.lower() == ".toml" else _get_named_recipe(str(source))).replace(changes)


def _get_named_recipe(name: str) -> Recipe:
    if name.lower() not in RECIPES:
        raise make_unknown_name_error("recipe", name, RECIPES)
    return RECIPES[name.lower()]


def _read_toml(path: Path) -> Recipe:
    """Read a file of settings, which may start from the named recipe `base`."""
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        if not settings:
            raise UserError('it has no settings. Start from a named recipe, as in: base = "mnist-cnn"')
        base = _get_named_recipe(str(settings.pop("base"))) if "base" in settings else Recipe()
        return base.replace({"name": path.stem, **settings})
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot use the recipe {path}: {getattr(error, 'strerror', error)}") from None
