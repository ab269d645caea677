"""A learner's functions, jitted for a mesh: many training steps over data on the device, and evaluation."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from jaxdigits.backends.accelerator.loop import run_static_loop
from jaxdigits.backends.compiler_options import get_compiler_options
from jaxdigits.core.learner import Learner
from jaxdigits.core.train_state import Batch, Carry, State, Weights
from jaxdigits.distributed.sharding import (
    BATCH_AXIS,
    BATCH_SHARDED,
    REPLICATED,
    STEP_BATCH_SHARDED,
    BatchSharding,
    get_platform,
)
from jaxdigits.preprocessing.normalization import Scaling


class StepInputs(NamedTuple):
    """The arguments of the compiled loop that are not donated."""

    totals: Any
    data: Any
    """A replicated `Batch` of all examples, or with no `batch_indices`, a sharded one of shape (steps, batch_size)."""
    batch_indices: Any
    bounds: Any
    """The first step and the end, as indices into `batch_indices` or `data`."""


class EvalOutputs(NamedTuple):
    """Predictions and named metrics, with one entry for each example."""

    predictions: Any
    metrics: Any


class CompiledSteps:
    """The jitted functions `init`, `init_optimizer`, `train`, `train_stacked` and `evaluate`.

    Built-in layers run under `shard_map`, so that each device runs the backend's code on its shard. A custom module is
    partitioned by `jit`, so that whatever it computes sees the global batch.
    """

    def __init__(self, learner: Learner, mesh: Mesh) -> None:
        self._learner, self.mesh, self._platform, recipe = learner, mesh, get_platform(mesh), learner.recipe
        self.has_custom_code = learner.has_custom_code
        self.uses_shard_map = learner.model.supports_shard_map and mesh.size > 1
        replicated = NamedSharding(mesh, REPLICATED)
        options = get_compiler_options(self._platform, deterministic=recipe.deterministic, cuda_graph=recipe.cuda_graph)
        jit = partial(jax.jit, out_shardings=replicated, compiler_options=options)
        self.init, self.init_optimizer = jit(self._init), jit(learner.train_step.optimizer.init)
        self.train = jit(self._train, static_argnums=0, donate_argnums=1)
        self.train_stacked = jit(self._train_stacked, static_argnums=0)
        # On one host the outputs stay sharded, so that no device waits for another.
        outputs = replicated if mesh.is_multi_process else NamedSharding(mesh, BATCH_SHARDED)
        self.evaluate = jit(
            self._map_shards(self._evaluate, (REPLICATED, BATCH_SHARDED), BATCH_SHARDED), out_shardings=outputs
        )

    @property
    def uses_device_loop(self) -> bool:
        return not (self._platform == "cpu" and self._learner.model.uses_xla_convolution)

    def _init(self, seed: Array, scaling: Scaling, learning_rate: Array) -> State:
        return self._learner.init(jax.random.key(seed))._replace(scaling=scaling, rate=learning_rate)

    def _train(self, trip_count: int | None, state: State, inputs: StepInputs) -> Carry:
        """Take the steps in `range(*inputs.bounds)`.

        With a `trip_count`, the loop has that static length. Without, any range runs on one executable, but a GPU
        would wait for the host to read the loop's condition at every step.
        """
        data_spec = STEP_BATCH_SHARDED if inputs.batch_indices is None else REPLICATED
        specs = REPLICATED, StepInputs(REPLICATED, data_spec, STEP_BATCH_SHARDED, REPLICATED)
        return self._map_shards(partial(self._train_on_shard, trip_count), specs, REPLICATED)(state, inputs)

    def _train_stacked(self, trip_count: int, states: Sequence[State], inputs: Sequence[StepInputs]) -> list[Carry]:
        """Do `_train` for several models on one device, under `vmap`. Resident data is the same for all."""
        is_resident = inputs[0].batch_indices is not None
        shared = {"data": inputs[0].data} if is_resident else {}
        members = [(state, each._replace(**dict.fromkeys(shared))) for state, each in zip(states, inputs, strict=True)]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
        carries = jax.vmap(lambda state, each: self._train_on_shard(trip_count, state, each._replace(**shared)))(
            *stacked
        )
        return [jax.tree.map(itemgetter(index), carries) for index in range(len(states))]

    def _train_on_shard(self, trip_count: int | None, state: State, inputs: StepInputs) -> Carry:
        totals, data, batch_indices, (start, stop) = inputs

        def run_step(index: Array, carry: Carry) -> Carry:
            indices = index if batch_indices is None else batch_indices[index]
            batch = jax.tree.map(lambda values: values.at[indices].get(mode="promise_in_bounds"), data)
            if not self.uses_shard_map:
                batch = lax.with_sharding_constraint(batch, NamedSharding(self.mesh, BATCH_SHARDED))
            state, metrics = self._learner.train_step(carry.state, batch, self._describe_shard(len(batch.y)))
            return Carry(state, jax.tree.map(partial(_record_metric, carry.state.step), carry.totals, metrics))

        if trip_count is None:
            return lax.fori_loop(start, stop, run_step, Carry(state, totals))
        if trip_count == 1:
            return run_step(start, Carry(state, totals))
        return run_static_loop(trip_count, lambda index, carry: run_step(start + index, carry), Carry(state, totals))

    def _describe_shard(self, local_count: int) -> BatchSharding:
        """If the device count does not divide the batch size, the batch ends in padding."""
        if not self.uses_shard_map:
            return BatchSharding()
        batch_size, padded_size = self._learner.recipe.batch_size, local_count * self.mesh.size
        is_real = BatchSharding(BATCH_AXIS).get_example_indices(local_count) < batch_size
        weights = 1.0 if batch_size == padded_size else is_real * jnp.float32(padded_size / batch_size)
        return BatchSharding(BATCH_AXIS, weights, padded_size - local_count)

    def _evaluate(self, weights: Weights, batch: Batch) -> EvalOutputs:
        learner, (outputs, auxiliary) = self._learner, self._learner.apply_model(weights, batch.x)
        metrics = learner.measure(outputs, batch.y, weights.scaling, params=weights.params, auxiliary=auxiliary)
        return EvalOutputs(learner.task.compute_predictions(outputs, weights.scaling.targets), metrics)

    def _map_shards(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        if not self.uses_shard_map:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _record_metric(step: Array, total: Array, value: Array) -> Array:
    return total.at[step % len(total)].set(value) if total.ndim else total + value
