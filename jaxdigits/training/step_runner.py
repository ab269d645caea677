"""The training state on the devices, and the calls of the compiled loop that advance it."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import wait
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdigits import backends
from jaxdigits.core.builders import build_model
from jaxdigits.core.compilation import get_compiled_steps, start_compiling
from jaxdigits.core.compiled_steps import StepInputs
from jaxdigits.core.data_spec import Examples
from jaxdigits.core.learner import Learner
from jaxdigits.core.memory import check_batch_memory, check_executable_memory, check_state_memory
from jaxdigits.core.train_state import Carry, Metrics, State, Weights
from jaxdigits.distributed.multihost import all_reduce_max, require_same_on_all_hosts
from jaxdigits.distributed.sharding import copy_to_host, get_platform, make_abstract_arrays, put_on_mesh
from jaxdigits.inference.batch_evaluator import BatchEvaluator
from jaxdigits.models.flops import count_flops_by_module
from jaxdigits.training.batch_loader import BatchLoader
from jaxdigits.training.model_stack import ModelStack

# The duration of the steps between two waits. It is short enough for progress and Ctrl-C, and long enough to amortize
# mapping a CPU call's scratch memory. An accelerator has two such ranges in flight.
_CPU_RANGE_SECONDS, _ACCELERATOR_RANGE_SECONDS = 0.8, 0.4
_MAX_CALL_FLOPS = 5e11  # a quarter of a second on a T4
_MAX_TRIP_COUNT, _MIN_TRIP_COUNT = 1024, 16


class LaunchedSteps(NamedTuple):
    totals: Metrics  # of the epoch, on the device
    step_count: int
    launch_time: float


def choose_trip_count(max_trip_count: int, range_lengths: Iterable[int]) -> int:
    """Return a loop length that divides all `range_lengths`, else a short one, since remainders run step by step."""
    common = math.gcd(*range_lengths)
    divisor = max(count for count in range(1, max_trip_count + 1) if common % count == 0)
    return divisor if divisor >= _MIN_TRIP_COUNT else min(max_trip_count, _MIN_TRIP_COUNT)


class StepRunner:
    """Compiles a learner for `mesh`, and runs its steps on `train`. `fit`, `bench` and `find_rate` all use it.

    On a CPU, one executable runs any range of steps. On an accelerator or in a `stack`, the loop has a static
    `trip_count`. Its calls start at fixed steps, so a resumed run executes the same programs as an unbroken one.
    """

    def __init__(
        self,
        learner: Learner,
        mesh: Mesh,
        train: Examples,
        validation: Examples | None = None,
        stack: ModelStack | None = None,
    ) -> None:
        self._learner, self.mesh, self._stack, recipe = learner, mesh, stack, learner.recipe
        self.is_asynchronous = backends.is_accelerator(get_platform(mesh))
        require_same_on_all_hosts("recipes", lambda: repr(recipe.to_dict()).encode())
        require_same_on_all_hosts(
            "data", lambda: train.y[train.indices].tobytes() + train.x[train.indices[:64]].tobytes()
        )
        check_batch_memory(recipe, learner.model.input_shape)
        _, steps_per_epoch, step_count = learner.step_counts
        with stack.lock if stack else nullcontext():
            resident_data = stack.resident_data if stack else {}
            self._loader = BatchLoader(train, recipe.batch_size, recipe.seed, mesh, steps_per_epoch, resident_data)
        data, batch_indices, _ = self._loader.get_buffer(0)

        start_time = time.perf_counter()
        self._steps = steps = get_compiled_steps(learner, mesh)
        init_arguments = np.uint32(recipe.seed), learner.scaling, learner.learning_rate
        traced_init = steps.init.trace(*init_arguments)
        state, totals, bounds = make_abstract_arrays(
            (traced_init.out_info, self._make_zero_totals(), np.int32([0, 0])), mesh
        )
        check_state_memory(state)
        inputs = StepInputs(totals, data, batch_indices, bounds)
        self._compile_loop = cache(
            lambda trip_count: start_compiling(steps.train.trace(trip_count, state, inputs), steps)
        )
        self._weight_shapes = Weights(state.params, state.stats, state.scaling)
        range_lengths = self._loader.buffer_steps, steps_per_epoch, step_count
        self.trip_count = self._choose_trip_count(range_lengths)
        has_remainder = self.trip_count and math.gcd(*range_lengths) % self.trip_count
        loops = [] if stack else [self._compile_loop(count) for count in [self.trip_count, *[1] * bool(has_remainder)]]
        init_future = start_compiling(traced_init, steps)
        self.validator = validation and BatchEvaluator(learner, mesh, self._weight_shapes, validation)
        wait([*loops, init_future, *([self.validator.compilation] if self.validator else [])])
        for loop in loops:
            check_executable_memory(loop.result(), mesh, recipe.batch_size)
        self.compile_seconds = time.perf_counter() - start_time

        self.carry = Carry(init_future.result()(*init_arguments), self._make_zero_totals())
        self.step, self._range_length, self._completion_time = 0, 1, 0.0
        self.timed_step_count, self.step_seconds = 0, 0.0  # in this process

    @property
    def state(self) -> State:
        return self.carry.state

    def run_steps(self, until: int) -> dict[str, float]:
        """Run the next range of steps, at most to step `until`, and return the epoch's metric totals."""
        return self.wait_for_steps(self.launch_steps(until))

    def launch_steps(self, until: int) -> LaunchedSteps:
        """Enqueue the next range of steps, at most to step `until`."""
        launch_time, (data, batch_indices, steps) = time.perf_counter(), self._loader.get_buffer(self.step)
        first = index = self.step - steps.start
        stop = min(until, steps.stop, self.round_up_step(self.step + self._range_length)) - steps.start
        while index < stop:
            is_whole_call = not self.trip_count or (index % self.trip_count == 0 and index + self.trip_count <= stop)
            trip_count = self.trip_count if is_whole_call else 1
            inputs = StepInputs(self.carry.totals, data, batch_indices, np.int32([index, stop]))
            if self._stack and trip_count:
                self.carry = self._stack.train(self._steps, trip_count, self.state, inputs)
            else:
                self.carry = self._compile_loop(trip_count).result()(self.state, inputs)
            index += trip_count or stop - index
        self.step = steps.start + stop
        self._loader.get_buffer(self.step)  # overlaps with the steps
        return LaunchedSteps(self.carry.totals, stop - first, launch_time)

    def wait_for_steps(self, launched: LaunchedSteps) -> dict[str, float]:
        """Return the epoch's metric totals after the `launched` steps, and adapt the length of the next range."""
        totals, now = self.read_totals(launched.totals), time.perf_counter()
        seconds, self._completion_time = now - max(launched.launch_time, self._completion_time), now
        self.timed_step_count += launched.step_count
        self.step_seconds += seconds
        target = _ACCELERATOR_RANGE_SECONDS if self.is_asynchronous else _CPU_RANGE_SECONDS
        self._range_length = all_reduce_max(
            max(1, int(launched.step_count * target / seconds), self._range_length // 2)
        )
        return totals

    def round_up_step(self, step: int) -> int:
        """Return the first step from `step` on at which a whole call of the loop can start."""
        steps_per_epoch = self._learner.step_counts.per_epoch
        padding = -(step % steps_per_epoch % self._loader.buffer_steps) % (self.trip_count or 1)
        return step + min(padding, -step % steps_per_epoch)

    def read_totals(self, totals: Metrics) -> dict[str, float]:
        """Return each metric's sum. The gradient norm has none, since it is infinite when a loss scale overflows."""
        totals, omitted = jax.device_get(totals), self._learner.recipe.log_steps and "gradient_norm"
        return {name: float(totals[name].sum()) for name in self._learner.metric_names if name != omitted}

    def reset_totals(self) -> None:
        self.carry = self.carry._replace(totals=self._make_zero_totals())

    def get_weights(self, weights: Weights | None = None) -> Weights:
        """Return a NumPy copy of the on-device `weights`, by default the current ones."""
        return copy_to_host(weights or self.state.weights)

    def set_weights(self, weights: Weights) -> None:
        """Start from the NumPy `weights`, before the first step."""
        self.replace_state(**weights._asdict(), average=self.state.average and (weights.params, weights.stats))
        if "optimizer" in self._learner.recipe.custom_objects:  # its state may hold a copy of the parameters
            self.carry = self.carry._replace(
                state=self.state._replace(optimizer=self._steps.init_optimizer(self.state.params))
            )

    def replace_state(self, **fields: Any) -> None:
        """Replace fields of the state with NumPy values."""
        self.carry = self.carry._replace(state=self.state._replace(**self._copy_to_mesh(fields)))

    def restore_carry(self, carry: Carry) -> None:
        self.carry, self.step = self._copy_to_mesh(carry), int(carry.state.step)

    def prepare_eval_weights(self, weights: Weights) -> Weights:
        """Convert NumPy `weights` to the argument of this runner's evaluators."""
        return put_on_mesh(weights, self.mesh)

    def build_evaluator(self, examples: Examples) -> BatchEvaluator:
        return BatchEvaluator(self._learner, self.mesh, self._weight_shapes, examples)

    def _choose_trip_count(self, range_lengths: tuple[int, ...]) -> int | None:
        if not self._steps.uses_device_loop:
            return 1
        if not (self.is_asynchronous or self._stack):
            return None
        recipe, shape = self._learner.recipe, self._learner.model.input_shape
        model = build_model(recipe, shape, self._learner.task.output_dim)  # with direct convolutions
        flops = count_flops_by_module(
            model.apply, self._weight_shapes.variables, jax.ShapeDtypeStruct((1, *shape), "f4")
        )
        step_flops = 3 * flops.total() * recipe.batch_size * (self._stack.size if self._stack else 1) / self.mesh.size
        call_flops = _MAX_CALL_FLOPS if self.is_asynchronous else _MAX_CALL_FLOPS / 20
        max_trip_count = min(_MAX_TRIP_COUNT, *range_lengths, int(call_flops / max(1, step_flops)))
        return choose_trip_count(max(1, max_trip_count), range_lengths)

    def _make_zero_totals(self) -> dict[str, Any]:
        shape = (self._learner.step_counts.per_epoch,) if self._learner.recipe.log_steps else ()
        return {name: np.zeros(shape, np.float32) for name in self._learner.metric_names}

    def _copy_to_mesh(self, tree: Any) -> Any:
        """The carry is donated, and a CPU device may share its buffer with the NumPy array that it was given."""
        return put_on_mesh(copy_to_host(tree), self.mesh)
