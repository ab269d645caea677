"""Custom code in a recipe: a module, an optimizer, a loss or metrics. It is described when stored, never serialized."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, NoReturn

import flax.linen as nn
import numpy as np
from jax import Array
from pydantic import GetPydanticSchema, WrapSerializer, WrapValidator

from jaxdigits.errors import UserError
from jaxdigits.layers import Layer
from jaxdigits.layers.linen import contains_linen_layer, wrap_linen_layers
from jaxdigits.layers.user_code import is_function, reject_nnx_instance
from jaxdigits.models.function_adapter import FunctionPair

MetricFn = Callable[[Array, Array], Array]
"""Maps outputs and targets to one value for each example."""

LossFn = Callable[..., Array]
"""A `MetricFn` that may also take the keywords `params` and `auxiliary`."""

ModelSource = Sequence[Layer | nn.Module | Callable[..., Any]] | nn.Module | Callable[..., Any] | FunctionPair
"""Hidden layers, a Linen module, an NNX class or factory, or the functions `(init, apply)`."""

CUSTOM_KEY = "own"  # a stored custom object is {CUSTOM_KEY: description}


@dataclass(frozen=True)
class Metric:
    """A metric of a whole split, for a recipe's `metrics`. It runs on the host after each validation.

    Attributes:
        function: Maps the NumPy arrays `targets` and `outputs` of an `Evaluation` to one number. They come in
            scikit-learn's order: (N,) class indices and (N, K) probabilities, or (N,) true and predicted values.
        higher_is_better: The direction in which it ranks epochs and candidates, as the `monitor`.
    """

    function: Callable[[np.ndarray, np.ndarray], Any]
    _: KW_ONLY
    higher_is_better: bool

    def __post_init__(self) -> None:
        if not (callable(self.function) and isinstance(self.higher_is_better, bool)):
            raise UserError(f"Metric expects a function and a bool, got {describe_object(self)}.")

    def __call__(self, targets: np.ndarray, outputs: np.ndarray) -> Any:
        """Return `function(targets, outputs)`."""
        return self.function(targets, outputs)


@dataclass(frozen=True)
class MissingCode:
    """The placeholder for custom code in a loaded run. It raises if training uses it."""

    setting: str
    description: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        argument = f"{{{self.setting!r}: ...}}" if "." in self.setting else f"{self.setting}=..."
        hint = f"To train with its recipe, pass it again: run.recipe.replace({argument})."
        raise UserError(f"This run was trained with a custom {self.setting}, and code is never stored. {hint}")

    init = update = __call__

    def __repr__(self) -> str:
        return self.description


def normalize_model(model: Any) -> Any:
    """Convert two functions to a `FunctionPair`, and wrap the Linen modules and functions among other layers."""
    reject_nnx_instance(model)
    if isinstance(model, type) and issubclass(model, nn.Module | Layer):
        raise UserError(f"`model` is the class {model.__name__}. Pass an instance of it.")
    if not isinstance(model, tuple | list):
        return model
    if len(model) == 2 and all(map(is_function, model)):
        return FunctionPair(*model)
    return _keep_identity(model, wrap_linen_layers(model))


def _keep_identity(layers: Any, normalized: Any) -> Any:
    """Studies tell custom code apart by `id`, so layers that include any must remain one object across recipes."""
    return layers if contains_linen_layer(layers) and layers == normalized else normalized


def _is_whole_model(value: Any) -> bool:
    """Any other callable than a layer or a Linen module is taken for an NNX factory."""
    return isinstance(value, FunctionPair | nn.Module) or (callable(value) and not isinstance(value, Layer))


IS_CUSTOM: dict[str, Callable[[Any], bool]] = {
    "model": lambda value: _is_whole_model(value) or contains_linen_layer(value),
    "optimizer": lambda value: hasattr(value, "init") and hasattr(value, "update"),
    "loss": callable,
    "metrics": lambda value: isinstance(value, dict) and bool(value) and all(map(callable, value.values())),
}


def allow_custom(setting: str, built_in_type: Any) -> GetPydanticSchema:
    """Return an annotation that validates a field as `built_in_type`, unless its value is custom code."""
    is_custom = IS_CUSTOM[setting]
    is_opaque = _is_whole_model if setting == "model" else is_custom  # layers are validated among Linen modules too
    annotated = Annotated[
        built_in_type,
        WrapValidator(lambda value, validate: value if is_opaque(value) else _keep_identity(value, validate(value))),
        WrapSerializer(lambda value, dump: encode_custom_object(value) if is_custom(value) else dump(value)),
    ]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(annotated))


def encode_custom_object(value: Any) -> dict[str, str]:
    return {CUSTOM_KEY: describe_object(value)}


def is_encoded_object(value: Any) -> bool:
    """Return whether `value` is a result of `encode_custom_object`."""
    return isinstance(value, dict) and isinstance(value.get(CUSTOM_KEY), str)


def get_keywords(function: Callable[..., Any] | None) -> list[str]:
    """Return which of the optional arguments `params` and `auxiliary` a custom loss names."""
    names = list(inspect.signature(function).parameters)[2:] if function else []
    return [name for name in names if name in ("params", "auxiliary")]


def describe_object(value: Any) -> str:
    """Return a `repr` without memory addresses, which is the same in every process."""
    if IS_CUSTOM["optimizer"](value) and not isinstance(value, MissingCode):
        return "an Optax transformation"
    return " ".join(re.sub(r" at 0x[0-9a-f]+|# \w+", "", repr(value)).split())
