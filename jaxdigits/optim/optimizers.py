"""Named optimizers, built from Optax transformations."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxdigits.errors import UserError, format_list
from jaxdigits.utils.config_types import Config, Fraction, NonNegativeFloat, PositiveFloat, PositiveInt

_DEPENDS_ON_NAME: Any = None
_DEFAULT_LEARNING_RATES = {"sgd": 0.01, "adadelta": 1.0}


@dataclass(frozen=True)
class Optimizer(Config):
    """A named optimizer.

    Attributes:
        name: "adam", "adamw", "rmsprop", "sgd", "adadelta" or "muon". Muon orthogonalizes each kernel's update and
            scales it to the RMS of Adam's; Adam trains the other parameters.
        learning_rate: Defaults to 0.01 for "sgd", 1 for "adadelta" and 0.001 for the others.
        betas: The decays of Adam's first and second moments.
        momentum: For "sgd" and "rmsprop".
        epsilon: Added to the denominator of an adaptive update.
        weight_decay: Applies to kernels only. It is decoupled for "muon" and "adamw", where it defaults to 0.004,
            and an L2 penalty otherwise.
        nesterov: Whether "sgd", "rmsprop", "adam" or "adamw" uses Nesterov momentum. Muon always does.
        max_gradient_norm: Clip the gradients to this global L2 norm.
        accumulation_steps: Average the gradients of this many steps for each update.
        rate_multipliers: Multipliers of the learning rate by parameter group, such as `{"*/bias": 2, "Conv_0/*": 0}`.
            A key is a glob pattern of parameter paths. A parameter that several keys match gets their product.
    """

    name: Literal["adam", "adamw", "rmsprop", "sgd", "adadelta", "muon"] = "adam"
    learning_rate: PositiveFloat = _DEPENDS_ON_NAME
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    momentum: Fraction = 0.0
    epsilon: PositiveFloat = 1e-7
    weight_decay: NonNegativeFloat = _DEPENDS_ON_NAME
    nesterov: bool = False
    max_gradient_norm: PositiveFloat | None = None
    accumulation_steps: PositiveInt = 1
    rate_multipliers: dict[str, NonNegativeFloat] | None = field(default=None, hash=False)

    applicable_to: ClassVar = {
        "betas": ("adam", "adamw", "muon"),
        "momentum": ("rmsprop", "sgd"),
        "nesterov": ("sgd", "rmsprop", "adam", "adamw"),
    }

    def __post_init__(self) -> None:
        if self.learning_rate is _DEPENDS_ON_NAME:
            object.__setattr__(self, "learning_rate", _DEFAULT_LEARNING_RATES.get(str(self.name), 1e-3))
        if self.weight_decay is _DEPENDS_ON_NAME:
            object.__setattr__(self, "weight_decay", 0.004 if self.name == "adamw" else 0.0)


def build_optimizer(
    optimizer: Optimizer | optax.GradientTransformation, layer_multipliers: Mapping[str, float]
) -> optax.GradientTransformationExtraArgs:
    """Return a transformation whose `update` takes `learning_rate`, so that changing it needs no recompilation.

    This is a wrapper and not an `optax.chain`, whose state would differ from that in stored checkpoints.

    Args:
        optimizer: A named optimizer, or a custom transformation, for which `learning_rate` is a multiplier.
        layer_multipliers: Further multipliers of the learning rate, by layer name.
    """
    inner = optax.with_extra_args_support(_build_named(optimizer) if isinstance(optimizer, Optimizer) else optimizer)

    def update(gradients: Any, state: Any, params: Any = None, *, learning_rate: Array, **extra_args: Any) -> Any:
        updates, state = inner.update(gradients, state, params, **extra_args)
        if layer_multipliers:
            updates = {name: optax.tree.scale(layer_multipliers.get(name, 1), each) for name, each in updates.items()}
        return optax.tree.scale(learning_rate, updates), state

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _build_named(config: Optimizer) -> optax.GradientTransformation:
    """Build the transformation at a learning rate of 1."""
    transformation = _BUILDERS[config.name](config)
    if config.weight_decay and config.name not in ("adamw", "muon"):
        transformation = optax.chain(optax.add_decayed_weights(config.weight_decay, _mask_kernels), transformation)
    if config.max_gradient_norm:
        transformation = optax.chain(optax.clip_by_global_norm(config.max_gradient_norm), transformation)
    if config.rate_multipliers:
        transformation = optax.chain(transformation, _scale_by_path(config.rate_multipliers))
    if config.accumulation_steps > 1:
        transformation = optax.MultiSteps(transformation, config.accumulation_steps).gradient_transformation()
    return transformation


def _scale_by_path(multipliers: Mapping[str, float]) -> optax.GradientTransformation:
    def scale_updates(updates: Any, _: Any) -> Any:
        leaves, structure = jax.tree.flatten_with_path(updates)
        paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
        for pattern in multipliers:
            if not any(fnmatchcase(path, pattern) for path in paths):
                hint = f"Their paths are {format_list(paths)}."
                raise UserError(f"The optimizer.rate_multipliers key {pattern!r} matches no parameter. {hint}")
        scales = [math.prod(value for key, value in multipliers.items() if fnmatchcase(path, key)) for path in paths]
        return jax.tree.map(jnp.multiply, jax.tree.unflatten(structure, scales), updates)

    return optax.stateless(scale_updates)


def _mask_kernels(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def _build_muon(config: Optimizer) -> optax.GradientTransformation:
    def get_matrix_axes(leaf: Array) -> Any:
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), -1) if leaf.ndim > 1 else None

    return optax.contrib.muon(
        1.0,
        beta=config.betas[0],
        eps=config.epsilon,
        weight_decay=config.weight_decay,
        adam_b1=config.betas[0],
        adam_b2=config.betas[1],
        muon_weight_dimension_numbers=lambda params: jax.tree.map(get_matrix_axes, params),
        consistent_rms=0.2,
    )


_BUILDERS: dict[str, Callable[[Optimizer], optax.GradientTransformation]] = {
    "adam": lambda c: optax.adam(1.0, *c.betas, eps=c.epsilon, nesterov=c.nesterov),
    "adamw": lambda c: optax.adamw(
        1.0, *c.betas, eps=c.epsilon, weight_decay=c.weight_decay, mask=_mask_kernels, nesterov=c.nesterov
    ),
    "rmsprop": lambda c: optax.rmsprop(1.0, decay=0.9, eps=c.epsilon, momentum=c.momentum or None, nesterov=c.nesterov),
    "sgd": lambda c: optax.sgd(1.0, momentum=c.momentum or None, nesterov=c.nesterov),
    "adadelta": lambda c: optax.adadelta(1.0, rho=0.95, eps=c.epsilon),
    "muon": _build_muon,
}
