"""Timing the loop that `fit` runs, on synthetic data, against the machine's matmul peak."""

import math
import statistics
import time
import timeit
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Unpack

import jax
import numpy as np
from jax import lax

from jaxdigits.core.data_spec import Examples, make_default_spec
from jaxdigits.core.frozen_backbone import Head
from jaxdigits.core.learner import Learner
from jaxdigits.core.memory import check_batch_memory, translate_oom_errors
from jaxdigits.distributed.devices import choose_mesh, get_devices
from jaxdigits.distributed.sharding import get_platform
from jaxdigits.models.summary_table import Summary
from jaxdigits.preprocessing.normalization import Scaling, fit_affine
from jaxdigits.recipes import presets
from jaxdigits.recipes.applicability import reject_inapplicable_settings
from jaxdigits.recipes.config import Recipe, RecipeSettings
from jaxdigits.reporting.model_summary import summary
from jaxdigits.training.step_runner import StepRunner
from jaxdigits.utils.filesystem import PathLike

_DATA_BYTES = 2**25
_MAX_EXAMPLES = 60_000
_WARM_UP_SECONDS = 0.1


@dataclass(frozen=True)
class Timing:
    """The result of `bench`.

    Attributes:
        ms_per_step: The median of `rounds`.
        rounds: The milliseconds per step in each round.
        flops_per_second: Counted as for direct convolution. Winograd needs fewer, so this can exceed the peak.
        peak_flops_per_second: The measured rate of a large matmul on the same devices.
    """

    recipe: str
    batch_size: int
    platform: str
    devices: int
    precision: str
    lowering: str
    parameters: int
    ms_per_step: float
    rounds: tuple[float, ...]
    examples_per_second: float
    compile_seconds: float
    flops_per_second: float
    peak_flops_per_second: float


def bench(
    recipe: Recipe | PathLike,
    *,
    seconds: float = 2.4,
    rounds: int = 3,
    devices: int | None = None,
    platform: str | None = None,
    trace: PathLike | None = None,
    **settings: Unpack[RecipeSettings],
) -> Timing:
    """Time the training loop of `fit` on synthetic data, after compiling and warming up.

    Args:
        recipe: A recipe's name, a TOML file or a `Recipe`. Its augmentation is off, unless `settings` give one.
        seconds: The approximate duration of all rounds together.
        rounds: The number of timed rounds.
        devices: The maximum number of devices.
        platform: "cpu", "gpu" or "tpu". Defaults to JAX's default backend.
        trace: A directory for a profiler trace of one more round.
        **settings: Overrides of the recipe.

    Returns:
        The step time, throughput, compile time and FLOP/s.

    Raises:
        UserError: A setting is invalid or has no effect, or the batch does not fit in memory.
    """
    recipe = presets.recipe(recipe, augment=None).replace(settings).replace(steps=2**30)
    reject_inapplicable_settings(recipe, recipe.usual_shape)
    available = get_devices(platform)
    platform = available[0].platform
    check_batch_memory(recipe, recipe.usual_shape)
    learner = Learner(recipe, make_default_spec(recipe), platform=platform)
    # `fit` computes fixed features once, and its steps train the head on them.
    timed = Head(learner).learner if recipe.has_fixed_features else learner
    mesh = choose_mesh(available, recipe.batch_size, learner.model, devices)
    with translate_oom_errors(recipe.batch_size):
        examples = _generate_examples(timed)
        scaling_name = "none" if recipe.has_fixed_features else recipe.scaling
        scaling = Scaling(fit_affine(scaling_name, examples.x, examples.indices))
        spec = replace(timed.problem, example_count=len(examples.indices))
        runner = StepRunner(Learner(timed.recipe, spec, scaling=scaling, platform=platform), mesh, examples)
        estimate = _time_steps(runner, 1)
        for _ in range(2):
            estimate = _time_steps(runner, math.ceil(1e3 * min(seconds, _WARM_UP_SECONDS) / estimate) or 1)
        times = [_time_steps(runner, max(1, round(1e3 * seconds / rounds / estimate))) for _ in range(rounds)]
        if trace:
            with jax.profiler.trace(trace):
                runner.run_steps(runner.step + 20)

    median, network = statistics.median(times), summary(recipe)
    throughput = 1e3 * recipe.batch_size / median
    cpu = get_platform(mesh) == "cpu"  # its devices share the cores, and one matmul already uses them all
    return Timing(
        recipe=recipe.name,
        batch_size=recipe.batch_size,
        platform=get_platform(mesh),
        devices=mesh.size,
        precision=recipe.compute_dtype,
        lowering=learner.lowering,
        parameters=network.parameters,
        ms_per_step=median,
        rounds=tuple(times),
        examples_per_second=throughput,
        compile_seconds=runner.compile_seconds,
        flops_per_second=throughput * _count_training_flops(recipe, network, len(learner.model.backbone_layers)),
        peak_flops_per_second=_measure_peak_flops(mesh.local_devices[0], recipe.compute_dtype)
        * (1 if cpu else mesh.size),
    )


def _count_training_flops(recipe: Recipe, network: Summary, backbone_layer_count: int) -> int:
    """Per example: three passes for a trained layer, but two for the first, whose input needs no gradient."""
    flops = [row.flops for row in network.rows[1:]]
    frozen_count = backbone_layer_count if recipe.has_frozen_backbone else 0
    frozen_flops, trained = 0 if recipe.has_fixed_features else sum(flops[:frozen_count]), flops[frozen_count:]
    return frozen_flops + 3 * sum(trained) - next(filter(None, trained), 0)


def _generate_examples(learner: Learner) -> Examples:
    generator, recipe, shape = np.random.default_rng(0), learner.recipe, learner.model.input_shape
    count = max(2 * recipe.batch_size, min(_MAX_EXAMPLES, _DATA_BYTES // math.prod(shape)))
    x = generator.integers(256, size=(count, *shape), dtype=np.uint8)
    y = generator.integers(recipe.usual_classes, size=count).astype(learner.task.target_dtype)
    return Examples(x if len(shape) == 3 else x.astype(np.float32) / 255, y, np.arange(count))


def _time_steps(runner: StepRunner, step_count: int) -> float:
    """Return the milliseconds per step."""
    first, start_time = runner.step, time.perf_counter()
    until = runner.round_up_step(first + step_count)
    while runner.step < until:
        runner.run_steps(until)
    return 1e3 * (time.perf_counter() - start_time) / (until - first)


@cache
def _measure_peak_flops(device: Any, precision: str) -> float:
    """Return the best FLOP/s of a few large square matmuls."""
    size = 1536 if device.platform == "cpu" else 8192
    matrix = jax.device_put(np.ones((size, size), precision), device)
    matmul = jax.jit(lambda matrix: lax.dot(matrix, matrix, preferred_element_type=np.float32))
    times = timeit.repeat(lambda: matmul(matrix).block_until_ready(), number=1, repeat=6)
    return 2 * size**3 / min(times)
