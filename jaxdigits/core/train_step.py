"""One training step, as a pure function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxdigits import prng
from jaxdigits.augmentation.config import Augment
from jaxdigits.augmentation.mixing import gather_partners, mix_inputs
from jaxdigits.core.objective import Objective, WeightedTargets
from jaxdigits.core.train_state import Batch, Metrics, State
from jaxdigits.distributed.all_reduce import all_reduced_value_and_grad
from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.layers import Context
from jaxdigits.models.protocol import Model, Variables
from jaxdigits.optim.averaging import get_evaluation_params, update_ema
from jaxdigits.optim.loss_scaling import scale_backward_pass
from jaxdigits.preprocessing.normalization import Scaling

_AUGMENTATION_STREAM, _DROPOUT_STREAM, _MIXING_STREAM = range(3)


@dataclass(frozen=True)
class TrainStep:
    model: Model
    objective: Objective
    optimizer: optax.GradientTransformationExtraArgs
    schedule: optax.Schedule
    augment: Augment
    ema_fraction: float
    metric_names: tuple[str, ...]  # XLA removes the computation of the others

    def __call__(self, state: State, batch: Batch, sharding: BatchSharding) -> tuple[State, Metrics]:
        """Update `state` on this device's shard of a batch. The metrics are means over the global batch."""
        step_seed = prng.fold_in(prng.key_to_seed(state.key), state.step)
        seeds = prng.fold_in(step_seed, sharding.get_example_indices(len(batch.y)))
        x, targets = self._prepare_batch(batch, state.scaling, seeds, sharding)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        context = Context(is_training=True, seeds=prng.fold_in(seeds, _DROPOUT_STREAM), sharding=sharding)

        def compute_loss(params: Any) -> tuple[Array, tuple[Metrics, Variables]]:
            result = self.model.apply_training({"params": params, **state.stats}, x, key, context)
            outputs, extras = self.objective.validate_outputs(result.outputs), {"auxiliary": result.auxiliary_outputs}
            loss, metrics = self.objective.compute_means(outputs, targets, state.scaling, params=params, **extras)
            return loss + result.auxiliary_loss, (metrics, result.model_state)

        scaled_loss = scale_backward_pass(compute_loss, state.optimizer)
        preaveraged = self.model.find_preaveraged_layers(sharding)
        value_and_grad = all_reduced_value_and_grad(scaled_loss, sharding.axis_name, preaveraged)
        (loss, (metrics, stats)), gradients = value_and_grad(state.params)

        learning_rate = state.rate * self.schedule(state.step)
        extra_args = {"value": loss, "grad": gradients, "value_fn": _make_value_fn(value_and_grad)}
        updates, opt_state = self.optimizer.update(
            gradients, state.optimizer, state.params, learning_rate=learning_rate, **extra_args
        )
        params = optax.apply_updates(state.params, updates)
        latest = get_evaluation_params(params, opt_state), stats
        ema = state.average and update_ema(state.average, latest, state.step, self.ema_fraction)
        state = state._replace(params=params, stats=stats, optimizer=opt_state, step=state.step + 1, average=ema)
        metrics = {"learning_rate": learning_rate, "gradient_norm": optax.tree.norm(gradients)} | metrics
        return state, {name: metrics[name] for name in self.metric_names}

    def _prepare_batch(
        self, batch: Batch, scaling: Scaling, seeds: Array, sharding: BatchSharding
    ) -> tuple[Array, list[WeightedTargets]]:
        """Return the augmented and normalized inputs, and the terms of the loss."""
        augment, (x, y, weight) = self.augment, batch
        x, labels = x.reshape(len(y), *self.model.input_shape), y.argmax(-1) if y.ndim == 2 else y
        x = scaling.inputs.transform(augment(x, prng.fold_in(seeds, _AUGMENTATION_STREAM), labels))
        weight = jnp.ones(len(y), jnp.float32) if weight is None else _normalize_weights(weight, sharding.axis_name)
        targets = [WeightedTargets(y, weight)]
        if augment.mixup or augment.cutmix:
            partner_x, partner_y, partner_weight = gather_partners((x, y, weight), sharding)
            x, fraction = mix_inputs(x, partner_x, prng.fold_in(seeds, _MIXING_STREAM), augment.mixup, augment.cutmix)
            own = WeightedTargets(y, weight * (1 - fraction))
            targets = [own, WeightedTargets(partner_y, partner_weight * fraction)]
        return x, [WeightedTargets(y, weights * sharding.example_weights) for y, weights in targets]


def _normalize_weights(weights: Array, axis_name: str | None) -> Array:
    """Scale `weights` to a mean of 1 over the global batch, unless all are 0."""
    mean = lax.pmean(jnp.mean(weights), axis_name) if axis_name else jnp.mean(weights)
    return weights / jnp.where(mean == 0, 1, mean)


def _make_value_fn(value_and_grad: Callable[[Any], Any]) -> Callable[[Any], Array]:
    """Return the loss as a function of the parameters, for line searches. Its derivative is the all-reduced one."""
    compute_loss = jax.custom_jvp(lambda params: value_and_grad(params)[0][0])

    @compute_loss.defjvp
    def compute_jvp(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Array, Array]:
        (loss, _), gradients = value_and_grad(*primals)
        return loss, optax.tree.vdot(gradients, *tangents)

    return compute_loss
