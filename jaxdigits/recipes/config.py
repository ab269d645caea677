"""The `Recipe`: what to train and how, as a frozen value."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Annotated, Any, Literal, Self, TypedDict, Unpack

import optax
from pydantic import Field, TypeAdapter, ValidationError

from jaxdigits.augmentation.config import Augment
from jaxdigits.errors import UserError
from jaxdigits.layers.base import AnyLayer, Initializer, Layer
from jaxdigits.models.resnet import Backbone
from jaxdigits.optim.optimizers import Optimizer
from jaxdigits.optim.schedules import Schedule
from jaxdigits.preprocessing.normalization import ScalingName
from jaxdigits.recipes.custom_objects import (
    IS_CUSTOM,
    LossFn,
    Metric,
    MetricFn,
    ModelSource,
    allow_custom,
    encode_custom_object,
    get_keywords,
    normalize_model,
)
from jaxdigits.recipes.overrides import apply_overrides
from jaxdigits.tasks import RegressionLoss, TaskName
from jaxdigits.utils.config_types import Config, Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt
from jaxdigits.utils.filesystem import PathLike

MetricFns = dict[str, MetricFn | Metric]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

Precision = Literal["float32", "bfloat16", "float16", "auto"]

_DEPENDS_ON_BACKBONE: Any = None
_NAMED_COMPONENTS: dict[str, Any] = {"optimizer": Optimizer, "schedule": Schedule}
_HISTORY_COLUMNS = ("epoch", "step", "seconds", "loss", "own_loss", "accuracy", "mae", "learning_rate")


class RecipeSettings(TypedDict, total=False):
    """Keyword arguments that override the fields of a `Recipe`. A mapping changes only the keys that it has."""

    name: str
    model: ModelSource | Sequence[Layer | Mapping[str, Any]]
    backbone: Backbone | PathLike | Mapping[str, Any] | None
    initialiser: Initializer
    task: TaskName
    regression_loss: RegressionLoss
    loss: LossFn | None
    metrics: Mapping[str, MetricFn | Metric] | None
    label_smoothing: float
    scaling: ScalingName
    optimizer: Optimizer | optax.GradientTransformation | str | Mapping[str, Any]
    schedule: Schedule | optax.Schedule | str | Mapping[str, Any] | None
    augment: Augment | Mapping[str, Any] | None
    averaging: float
    precision: Precision
    batch_size: int
    epochs: int
    steps: int | None
    validate_every: int | None
    validation: float
    refit: bool
    monitor: str
    keep_best: bool
    patience: int | None
    seed: int
    split_seed: int
    image_size: tuple[int, int] | None
    resize: Literal["squash", "crop"]
    usual_shape: tuple[int, ...]
    usual_classes: int
    checkpoint_interval: float | None
    deterministic: bool
    cuda_graph: bool
    log_steps: bool
    tta: int


class AllRecipeSettings(RecipeSettings, total=False):
    """`RecipeSettings` and the fraction `test`, which `fit` cannot take because its own `test` is data."""

    test: float


@dataclass(frozen=True)
class Recipe(Config):
    """An experiment's settings. The input shape and the classes come from the data.

    Attributes:
        name: The name in logs, reports and default directory names.
        model: The hidden layers, to which the output layer is added. They may include Linen modules and functions.
            Or a whole model that returns logits: a Linen module, an NNX class or factory, or `(init, apply)`.
        backbone: A pretrained network that precedes the hidden layers.
        initialiser: "keras" for Glorot-uniform kernels and zero biases, or "pytorch".
        task: "multiclass", "binary" (one logit) or "regression".
        regression_loss: "mse" or "mae".
        loss: A custom loss to minimize and to monitor, recorded in the history as `own_loss`. It maps logits and (N,)
            class indices, or (N,) predictions and targets in their own units, to (N,) losses. It also receives the
            keywords `params` and `auxiliary`, the model's further outputs, if its signature names them.
        metrics: Further history columns, by name. Each is a function of the same form as `loss`, or a `Metric`.
        label_smoothing: The fraction of each label that is spread over all classes. Reported losses exclude it.
        scaling: The input normalization. Defaults to "imagenet" with a backbone and to "standardise" without.
        optimizer: A named optimizer, or any Optax transformation.
        schedule: The learning-rate schedule. `replace` and `fit` also take any Optax schedule.
        augment: The augmentation of training images.
        averaging: If positive, validate and keep an EMA of the weights that spans this fraction of the steps so far.
        precision: The dtype of activations: "float32", "bfloat16", "float16" (with dynamic loss scaling), or "auto" for
            the fastest that is verified on the device. Parameters, statistics, logits and the loss are float32.
        batch_size: The global batch size, over all devices.
        epochs: The number of passes over the training examples.
        steps: The number of steps, in place of `epochs`.
        validate_every: With `steps`, the number of steps that counts as an epoch. Defaults to one pass.
        validation: The fraction held out for validation, if the data has no such split.
        test: The fraction held out for testing, if the data has no such split.
        refit: Whether to train on the validation examples too.
        monitor: The validation metric that ranks epochs and a sweep's candidates: "loss", "score" (accuracy or MAE), a
            built-in metric such as "macro_f1", "auc" or "top_5_accuracy", or a key of `metrics`.
        keep_best: Whether the run keeps the weights of its best epoch, rather than of its last.
        patience: Stop early after this many epochs without improvement.
        seed: The seed of the initialization, batch order, augmentation and dropout.
        split_seed: The seed of the held-out splits, so that runs with different seeds are evaluated alike.
        image_size: The height and width to which images are resized. A named recipe's applies to image files only.
        resize: "squash" changes the aspect ratio, and "crop" takes a center crop.
        usual_shape: The input shape that `bench` and `summary` assume without data.
        usual_classes: The class count that they assume without data.
        checkpoint_interval: Seconds between checkpoints. Defaults to a value that grows with their size.
        deterministic: Whether a seed must give the same weights on a GPU too, at some cost in speed.
        cuda_graph: Whether to capture the training loop in a CUDA graph, as far as the JAX version safely can.
        log_steps: Whether to record the metrics and the gradient norm of every step, as `Run.step_history`.
        tta: The test-time augmentation of `Run.test`, and the default of `evaluate` and `predict`: a number of copies.
    """

    name: str = "custom"
    model: Annotated[ModelSource, allow_custom("model", tuple[AnyLayer, ...])] = ()
    backbone: Backbone | None = field(default=None, kw_only=True)
    initialiser: Initializer = "keras"
    task: TaskName = "multiclass"
    regression_loss: RegressionLoss = "mse"
    loss: Annotated[LossFn | None, allow_custom("loss", LossFn | None)] = None
    metrics: Annotated[MetricFns | None, allow_custom("metrics", dict[str, MetricFn] | None)] = field(
        default=None, hash=False
    )
    label_smoothing: Fraction = 0.0
    scaling: ScalingName = _DEPENDS_ON_BACKBONE
    optimizer: Annotated[Optimizer | optax.GradientTransformation, allow_custom("optimizer", Optimizer)] = Optimizer()
    schedule: Schedule = Schedule()
    augment: Augment = Augment()
    averaging: Fraction = 0.0
    precision: Precision = "float32"
    batch_size: PositiveInt = 64
    epochs: PositiveInt = 10
    steps: PositiveInt | None = None
    validate_every: PositiveInt | None = None
    validation: Fraction = 0.1
    test: Fraction = 0.0
    refit: bool = False
    monitor: str = "loss"
    keep_best: bool = True
    patience: PositiveInt | None = None
    seed: Seed = 0
    split_seed: Seed = 0
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    resize: Literal["squash", "crop"] = "squash"
    usual_shape: tuple[PositiveInt, ...] = (28, 28, 1)
    usual_classes: PositiveInt = 10
    checkpoint_interval: NonNegativeFloat | None = None
    deterministic: bool = False
    cuda_graph: bool = False
    log_steps: bool = False
    tta: NonNegativeInt = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", normalize_model(self.model))
        if callable(self.schedule):
            object.__setattr__(self, "schedule", Schedule("custom", function=self.schedule))
        if self.scaling is _DEPENDS_ON_BACKBONE:
            object.__setattr__(self, "scaling", "imagenet" if self.backbone else "standardise")

    def replace(self, changes: Mapping[str, Any] | None = None, /, **settings: Unpack[AllRecipeSettings]) -> Self:
        """Return a validated copy with other settings.

        Naming another optimizer or schedule resets it to that one's defaults. An Optax transformation has its own
        learning rate, so it resets the schedule unless that is given too.

        Args:
            changes: Settings by dotted key, such as `{"optimizer.learning_rate": 0.01}`.
            **settings: Top-level settings.

        Raises:
            UserError: A key is unknown or a value is invalid.
        """
        changes = {**(changes or {}), **settings}
        if "epochs" in changes:
            changes.setdefault("steps", None)
        if callable(changes.get("schedule")):  # as a mapping, it keeps a "schedule.warmup_steps" that precedes it
            changes["schedule"] = {"name": "custom", "function": changes["schedule"]}
        recipe = apply_overrides(dataclasses.replace(self, **self._get_reset_components(changes)), changes)
        superseded = () if "steps" not in changes else ("epochs",) if changes["steps"] else ("epochs", "validate_every")
        return recipe._validate().with_explicit_settings(self.explicit_settings.difference(superseded).union(changes))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON data. A custom object becomes `{"own": description}`."""
        functions = {key: encode_custom_object(value) for key, value in self.custom_objects.items() if "." in key}
        return _get_adapter().dump_python(apply_overrides(self, functions), mode="json", warnings=False)

    @property
    def custom_objects(self) -> dict[str, Any]:
        """The settings whose values are the user's code, by dotted key."""
        objects = {name: getattr(self, name) for name, is_custom in IS_CUSTOM.items() if is_custom(getattr(self, name))}
        functions = {"augment.custom": self.augment.custom, "schedule.function": self.schedule.function}
        return objects | {key: function for key, function in functions.items() if function}

    @property
    def has_frozen_backbone(self) -> bool:
        """Whether there is a backbone whose parameters do not train."""
        return bool(self.backbone and not self.backbone.rate)

    @property
    def has_fixed_features(self) -> bool:
        """Whether the layers after the backbone can train alone, on features that are computed once."""
        names_parameters = getattr(self.optimizer, "rate_multipliers", None) or "params" in get_keywords(self.loss)
        return self.has_frozen_backbone and not (self.augment or names_parameters)

    @property
    def compute_dtype(self) -> str:
        """The dtype of activations. No half precision is verified as faster at equal accuracy, so "auto" is float32."""
        # A stored run of a custom module may have a `precision` that it was not trained with.
        is_ignored = "model" in self.custom_objects and not self.is_explicit("precision")
        return "float32" if self.precision == "auto" or is_ignored else self.precision

    @cached_property
    def explicit_settings(self) -> frozenset[str]:
        """The dotted keys that the user set, as opposed to defaults and a named recipe's own settings."""
        names = {name for name, value in vars(Recipe(backbone=self.backbone)).items() if getattr(self, name) != value}
        return frozenset(names | ({"backbone"} if self.backbone else set()))

    def is_explicit(self, key: str) -> bool:
        """Return whether the user set the dotted `key`, a setting that contains it, or a setting within it."""
        return any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in self.explicit_settings)

    def with_explicit_settings(self, keys: Iterable[str]) -> Self:
        """Return an equal recipe whose `explicit_settings` are `keys`."""
        recipe = dataclasses.replace(self)
        vars(recipe)["explicit_settings"] = frozenset(keys)
        return recipe

    def _get_reset_components(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that `changes` reset. They are applied first, so the order of `changes` is irrelevant."""
        reset: dict[str, Any] = {}
        if changes.get("backbone") and not self.backbone:
            reset |= {"backbone": Backbone()} | ({} if self.is_explicit("scaling") else {"scaling": "imagenet"})
        if IS_CUSTOM["optimizer"](changes.get("optimizer")) and not IS_CUSTOM["optimizer"](self.optimizer):
            reset["schedule"] = Schedule()
        for key, cls in _NAMED_COMPONENTS.items():
            value = changes.get(f"{key}.name", changes.get(key))
            name = value.get("name") if isinstance(value, Mapping) else value
            if isinstance(name, str) and name != getattr(getattr(self, key), "name", None):
                reset[key] = cls(name)
        return reset

    def _validate(self) -> Self:
        try:
            recipe = _get_adapter().validate_python(self)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise UserError(f"Invalid recipe setting {key}={first['input']!r}: {first['msg']}.") from None
        for key in _NAMED_COMPONENTS.keys() - self.custom_objects.keys():
            _reject_unused_options(key, getattr(recipe, key))
        if recipe.backbone and "model" in self.custom_objects:
            raise UserError("`backbone` needs built-in layers as `model`, not a custom module. Set backbone=None.")
        if recipe.schedule.name == "custom" and not recipe.schedule.function:
            raise UserError("schedule=custom needs schedule.function. Pass an Optax schedule as `schedule`.")
        if recipe.schedule.function and "optimizer" in self.custom_objects:
            hint = "Pass the schedule to it as its learning rate."
            raise UserError(f"An Optax `schedule` cannot replace the learning rate of an Optax `optimizer`. {hint}")
        if self.loss and recipe.label_smoothing:
            raise UserError("label_smoothing has no effect on a custom loss. Set label_smoothing=0.")
        reserved = [*_HISTORY_COLUMNS, *["gradient_norm"] * recipe.log_steps]
        for name in self.metrics or ():
            if not isinstance(name, str) or name in reserved or name.startswith("validation_"):
                raise UserError(f"A metric cannot be named {name!r}, which the history reserves. Rename it.")
        return recipe


@cache
def _get_adapter() -> TypeAdapter[Any]:
    return TypeAdapter(Recipe)


def _reject_unused_options(key: str, config: Optimizer | Schedule) -> None:
    for option, names in config.applicable_to.items():
        if config.name not in names and getattr(config, option) != getattr(type(config), option):
            hint = f"Remove it, or set {key}={' or '.join(names)}."
            raise UserError(f"{key}.{option} has no effect with {key}={config.name}. {hint}")
