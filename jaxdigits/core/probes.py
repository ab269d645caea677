"""Recognizing custom code by its outputs on fixed synthetic inputs.

Code is never stored, and its traced program differs between JAX versions and backends. Its outputs do not, apart from
rounding, so a checkpoint stores them as `probes.*`.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxdigits import prng
from jaxdigits.augmentation.config import Augment
from jaxdigits.core.builders import build_model
from jaxdigits.core.compilation import hash_program, start_compiling
from jaxdigits.core.learner import Learner
from jaxdigits.core.train_state import Weights
from jaxdigits.errors import UserError
from jaxdigits.layers import Context
from jaxdigits.models.protocol import Model, infer_variable_shapes
from jaxdigits.recipes.custom_objects import get_keywords
from jaxdigits.utils.hashing import Arrays

_MODEL_EXAMPLE_COUNT = 4
_AUGMENT_EXAMPLE_COUNT = 32
_LOSS_EXAMPLE_COUNT = 256
_SCHEDULE_STEPS = np.unique(np.geomspace(1, 1e7, 4096).astype(np.int32) - 1)
_OPTIMIZER_STEPS = np.int32([0, 1, 2, 3, *4 ** np.arange(1, 11)])
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 5e-2


def compile_probes(learner: Learner, weights: Weights, *, training: bool = True) -> Callable[[Weights], Arrays]:
    """Return a function from NumPy weights to the probe outputs of `learner`'s custom code, by name.

    Only the shapes of `weights` are used. Without `training`, only the model's inference mode is probed.
    """
    custom = learner.recipe.custom_objects if training else {}
    float32_recipe = replace(learner.recipe, precision="float32")
    model = build_model(float32_recipe, learner.model.input_shape, learner.task.output_dim)

    def compute_probes(weights: Weights) -> dict[str, Array]:
        return {
            **(_probe_model(model, weights, training) if learner.model.has_custom_code else {}),
            **({"loss": _probe_loss(learner, model, weights)} if "loss" in custom else {}),
            **({"optimizer": _probe_optimizer(learner, weights.params)} if "optimizer" in custom else {}),
            **({"schedule": _probe_schedule(learner)} if "schedule.function" in custom else {}),
            **(_probe_augment(learner, weights) if "augment.custom" in custom else {}),
        }

    if not (learner.model.has_custom_code or custom.keys() - {"metrics"}):
        return lambda weights: {}
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(compute_probes).trace(weights)
        uses_half_precision = "f16[" in str(traced.jaxpr)
        tolerance = np.array(_HALF_PRECISION_TOLERANCE if uses_half_precision else _TOLERANCE)
        executable = start_compiling(traced)
    return lambda weights: {"tolerance": tolerance, **jax.tree.map(np.array, executable.result()(weights))}


def find_changed_code(stored: Arrays, current: Arrays) -> Iterable[str]:
    """Yield the setting, such as "loss", of each probe in both `stored` and `current` whose outputs differ."""
    names = sorted(stored.keys() & current.keys() - {"tolerance", "dropout_mask"})
    if not np.array_equal(stored.get("dropout_mask"), current.get("dropout_mask")):
        names = [name for name in names if not name.startswith(("model.training", "augment"))]  # another PRNG
    for name in names:
        expected, actual, tolerance = stored[name], current[name], max(stored["tolerance"], current["tolerance"])
        # The optimizer's outputs are magnitudes, which do not cancel, and which a schedule spreads over decades.
        scale = 0 if name == "optimizer" else np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).mean()
        atol = tolerance * scale + 1e-12
        if expected.shape != actual.shape or not np.allclose(actual, expected, tolerance, atol, equal_nan=True):
            yield name.partition(".")[0]


def require_same_model(learner: Learner, weights: Weights, probes: Arrays, run_name: str) -> None:
    """Raise `UserError` if `learner`'s model no longer computes from `weights` what `probes` recorded."""
    if "model.inference" in probes:
        for _ in find_changed_code(probes, compile_probes(learner, weights, training=False)(weights)):
            hint = "Restore the module or layer and the globals that it reads, or train again."
            evidence = "it computes other outputs from the same weights"
            raise UserError(f"The model's code has changed since {run_name} was trained: {evidence}. {hint}")


def hash_optimizer_program(learner: Learner) -> str:
    """Hash the traced update. This sees every constant, such as a schedule's boundary, within one JAX version."""

    def update(params: Any) -> Any:
        return _update_once(learner.train_step.optimizer, params, learner.train_step.optimizer.init(params), params)

    params = infer_variable_shapes(learner.model)["params"]
    return hash_program(jax.jit(update).trace(params), "cpu")


def _generate_model_inputs(model: Model) -> Array:
    x = 2 * prng.sample_symmetric(0, (_MODEL_EXAMPLE_COUNT, *model.input_shape))
    return x.at[::2].set(abs(x[::2]))  # so that some outputs are finite if the model takes a logarithm


def _probe_model(model: Model, weights: Weights, training: bool) -> dict[str, Any]:
    x = _generate_model_inputs(model)
    probes = {"model.inference": model.apply(weights.variables, x).astype(jnp.float32)}
    if not training:
        return probes
    key, seeds = jax.random.key(0), jnp.arange(len(x), dtype=jnp.uint32)
    outputs, stats, auxiliary_loss, _ = model.apply_training(weights.variables, x, key, Context(True, seeds))
    changes = jax.tree.map(jnp.subtract, *map(_get_float_leaves, (stats, weights.stats)))
    return probes | {
        "model.training_outputs": outputs.astype(jnp.float32),
        "model.training_state": _compute_magnitudes(changes),
        "model.training_loss": jnp.float32(auxiliary_loss),
        "dropout_mask": _probe_prng(),
    }


def _probe_prng() -> Any:
    return nn.Sequential([nn.Dropout(0.5, deterministic=False)]).apply({}, jnp.ones(64), rngs=jax.random.key(0))


def _probe_augment(learner: Learner, weights: Weights) -> dict[str, Any]:
    """Return two random projections of each augmented image."""
    shape = _AUGMENT_EXAMPLE_COUNT, *learner.model.input_shape
    images = weights.scaling.inputs.inverse_transform(prng.sample_symmetric(5, shape))
    augmented = Augment(custom=learner.recipe.augment.custom)(images, jnp.arange(shape[0], dtype=jnp.uint32))
    changes = (augmented - images).reshape(len(images), -1)
    return {"augment": changes @ prng.sample_symmetric(6, (changes.shape[1], 2)), "dropout_mask": _probe_prng()}


def _probe_schedule(learner: Learner) -> Array:
    return jax.vmap(lambda step: jnp.float32(learner.train_step.schedule(step)))(_SCHEDULE_STEPS)


def _probe_loss(learner: Learner, model: Model, weights: Weights) -> Array:
    width, class_count = learner.task.output_dim, len(learner.classes or ())
    count = max(_LOSS_EXAMPLE_COUNT, min(class_count, 2**22 // width))
    auxiliary = None
    if "auxiliary" in get_keywords(learner.recipe.loss):
        count = _MODEL_EXAMPLE_COUNT
        _, auxiliary = model.apply_with_auxiliary(weights.variables, _generate_model_inputs(model))
    outputs = prng.sample_symmetric(1, (count, width)) * np.geomspace(0.1, 10, count, dtype="f4")[:, None]
    values = weights.scaling.targets.inverse_transform(prng.sample_symmetric(2, (count,)))
    y = jnp.arange(count) % class_count if class_count else values
    return learner.objective(outputs, y, weights.scaling, params=weights.params, auxiliary=auxiliary)


def _probe_optimizer(learner: Learner, params: Any) -> Array:
    """Return the mean magnitude of each leaf's update, with the state's counters set to each of `_OPTIMIZER_STEPS`."""
    params = jax.tree.map(lambda leaf: prng.sample_symmetric(3, leaf.shape).astype(leaf.dtype), params)

    def step(state: Any, count: Array) -> tuple[Any, Array]:
        state = jax.tree.map(lambda leaf: count if (leaf.shape, leaf.dtype) == ((), count.dtype) else leaf, state)
        gradients = jax.tree.map(lambda p: p + prng.sample_symmetric(4 + count, p.shape).astype(p.dtype), params)
        updates, state = _update_once(learner.train_step.optimizer, gradients, state, params)
        return state, _compute_magnitudes(updates)

    return lax.scan(step, jax.tree.map(jnp.asarray, learner.train_step.optimizer.init(params)), _OPTIMIZER_STEPS)[1]


def _update_once(optimizer: optax.GradientTransformationExtraArgs, gradients: Any, state: Any, params: Any) -> Any:
    def compute_loss(params: Any) -> Array:
        return optax.tree.norm(params, squared=True) / 2

    extra_args = {"value": compute_loss(params), "grad": gradients, "value_fn": compute_loss}
    return optimizer.update(gradients, state, params, learning_rate=1, **extra_args)


def _get_float_leaves(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def _compute_magnitudes(tree: Any) -> Array:
    return jnp.array([abs(leaf).mean(dtype=jnp.float32) for leaf in jax.tree.leaves(tree)])
