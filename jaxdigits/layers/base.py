"""The `Layer` base class, and the registry through which recipes validate and store layers."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from jax import Array
from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.errors import UserError
from jaxdigits.utils.config_types import Config

Shape = tuple[int, ...]
Params = dict[str, Array]
Initializer = Literal["keras", "pytorch"]

_LAYER_CLASSES: dict[str, type["Layer"]] = {}


class Context(NamedTuple):
    """The inputs of a forward pass other than the batch and the parameters."""

    is_training: bool = False
    seeds: Array | None = None
    """In training, (N,) uint32 seeds for `jaxdigits.prng`, which differ for each example, step and layer."""
    sharding: BatchSharding = BatchSharding()


class Layer(Config):
    """The base class of layers: a frozen dataclass of settings, with pure methods.

    Defining a subclass is enough to use it in a recipe. By default a layer has no parameters, keeps its input's shape
    and treats each example independently, so that a backend may pass it any part of the batch.

    A recipe stores a layer's fields and its `kind`, which defaults to the class name. A class that is defined again,
    as in a notebook, replaces the earlier one.
    """

    kind: ClassVar[str]
    uses_batch_statistics: ClassVar[bool] = False
    """Whether training calls `compute_batch_stats`, on the device's whole shard, before the layer."""
    optional_fields: ClassVar[tuple[str, ...]] = ()
    """The fields that are not stored at their defaults, so that older records without them compare equal."""

    def __init_subclass__(cls, *, register: bool = True) -> None:
        cls.kind = vars(cls).get("kind", cls.__name__)
        if (existing := _LAYER_CLASSES.get(cls.kind)) and existing.is_built_in():
            raise UserError(f"{cls.__name__} cannot have kind={cls.kind!r}, which names a built-in layer.")
        if register:
            _LAYER_CLASSES[cls.kind] = cls

    @classmethod
    def is_built_in(cls) -> bool:
        """Return whether jaxdigits defines this class. Backends never replace the code of a user's subclass."""
        return cls.__module__.startswith("jaxdigits.")

    @property
    def class_name(self) -> str:
        """The prefix of the layer's name in the model's variables."""
        return type(self).__name__

    @property
    def label(self) -> str:
        """The name in summaries and error messages."""
        return self.class_name

    def compute_output_shape(self, shape: Shape) -> Shape:
        """Return one example's output shape, given its input `shape`."""
        return shape

    def init_params(self, seed: Array, shape: Shape, initializer: Initializer) -> Params:
        """Return the trainable arrays by name, given a uint32 `seed` and one example's input `shape`."""
        return {}

    def init_state(self, shape: Shape) -> Params:
        """Return the arrays that `compute_batch_stats` updates, by name."""
        return {}

    def compute_batch_stats(self, x: Array, params: Params, context: Context) -> tuple[Params, Params]:
        """Return the state to use on the training batch `x`, and the state to keep for later steps and inference."""
        return {}, {}

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        """Apply the layer to a batch `x`, NHWC or NC. `params` holds the layer's parameters and state."""
        raise NotImplementedError


def _build_adapter(cls: type[Layer]) -> TypeAdapter[Any]:
    return TypeAdapter(cls if "__dataclass_fields__" in vars(cls) else dataclasses.dataclass(frozen=True)(cls))


_get_adapter: Callable[..., TypeAdapter[Any]] = cache(_build_adapter)


def _validate_layer(value: Any) -> Layer:
    if isinstance(value, Layer):
        return _get_adapter(type(value)).validate_python(value)
    settings = dict(value) if isinstance(value, Mapping) else {}
    if (kind := str(settings.pop("kind", None))) not in _LAYER_CLASSES:
        raise ValueError(f"expected a layer, or a mapping whose `kind` is one of {', '.join(_LAYER_CLASSES)}")
    return _get_adapter(_LAYER_CLASSES[kind]).validate_python(settings)


def _serialize_layer(layer: Layer) -> dict[str, Any]:
    omitted = {name for name in layer.optional_fields if getattr(layer, name) == getattr(type(layer), name)}
    return _get_adapter(type(layer)).dump_python(layer, mode="json", exclude=omitted) | {"kind": layer.kind}


AnyLayer = Annotated[Layer, PlainValidator(_validate_layer), PlainSerializer(_serialize_layer)]
