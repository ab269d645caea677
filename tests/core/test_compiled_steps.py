"""The StableHLO of the train and evaluate programs for accelerators, which `jax.export` lowers without one."""

import math
import re
from unittest import mock

import jax
import numpy as np
import pytest
from jax import export

import jaxdigits as jd
from jaxdigits.core import compiled_steps
from jaxdigits.core.data_spec import make_default_spec
from jaxdigits.distributed.sharding import BATCH_SHARDED, STEP_BATCH_SHARDED, make_abstract_arrays, make_mesh

ACCELERATORS = ["tpu", "gpu"]
HWNC_PERMUTATIONS = {"1, 2, 0, 3", "2, 0, 1, 3"}  # from NHWC, and back
DISPLACEMENT_FIELD_TYPE = r"\d+x2x28x28xf32"  # (N, 2, H, W): the einsum of `elastic` ends in the same permutation
# Every built-in layer and every augmentation.
AUGMENTED_RECIPE = jd.recipe(
    "mnist-robust",
    model=(
        jd.Conv(8),
        jd.Pool(),
        jd.Residual((jd.Conv(8, padding="same"), jd.BatchNorm())),
        jd.Dropout(0.1),
        jd.GlobalPool(),
        jd.Flatten(),
        jd.Dense(32),
    ),
    optimizer="sgd",
    augment={"flip_horizontal": True, "flip_vertical": True},
)


def lower_programs(recipe, platform, *, is_streaming=False):
    """Return the text of the train and evaluate programs on two devices, as `fit` would build them on `platform`."""
    learner = jd.Learner(recipe, make_default_spec(recipe, 1000), platform=platform)
    mesh = make_mesh(jax.devices("cpu")[:2])
    with mock.patch.object(compiled_steps, "get_platform", lambda mesh: platform):
        steps = compiled_steps.CompiledSteps(learner, mesh)
    assert steps.uses_device_loop

    def make_abstract_batch(*batch_shape):
        x = jax.ShapeDtypeStruct((*batch_shape, math.prod(recipe.usual_shape)), np.uint8)
        return jd.Batch(x, jax.ShapeDtypeStruct(batch_shape, learner.task.target_dtype))

    state, indices = jax.eval_shape(learner.init, jax.random.key(0)), np.zeros((3, recipe.batch_size), np.int32)
    state, totals = make_abstract_arrays((state, dict.fromkeys(learner.metric_names, np.float32(0))), mesh)
    if is_streaming:
        data, batch_indices = make_abstract_arrays(make_abstract_batch(*indices.shape), mesh, STEP_BATCH_SHARDED), None
    else:
        data = make_abstract_arrays(make_abstract_batch(1000), mesh)
        batch_indices = make_abstract_arrays(indices, mesh, STEP_BATCH_SHARDED)
    inputs = compiled_steps.StepInputs(totals, data, batch_indices, make_abstract_arrays(np.int32([0, 3]), mesh))
    calls = {
        steps.train: (3, state, inputs),
        steps.evaluate: (state.weights, make_abstract_arrays(make_abstract_batch(64), mesh, BATCH_SHARDED)),
    }
    platforms = ["cuda" if platform == "gpu" else platform]
    return [export.export(call, platforms=platforms)(*arguments).mlir_module() for call, arguments in calls.items()]


def count_max_gather_indices(text):
    shapes = re.findall(r'"stablehlo\.gather".*: \(tensor<\w+>, tensor<([\dx]*)u?i\d+>\)', text)
    return max((math.prod(map(int, shape.split("x")[:-1])) for shape in shapes), default=0)


def find_cpu_optimizations(text):
    transposes = re.findall(r"stablehlo\.transpose .*dims = \[([\d, ]+)\].*-> tensor<(\w+)>", text)
    has_hwnc_transpose = any(
        dims in HWNC_PERMUTATIONS and not re.fullmatch(DISPLACEMENT_FIELD_TYPE, result_type)
        for dims, result_type in transposes
    )
    is_present = {"barrier": "optimization_barrier" in text, "HWNC transpose": has_hwnc_transpose}
    return {name for name in is_present if is_present[name]}


@pytest.fixture(
    params=[(name, platform) for name in jd.RECIPES for platform in ACCELERATORS], ids="-".join, scope="module"
)
def named_programs(request):
    name, platform = request.param
    return jd.RECIPES[name], platform, *lower_programs(jd.RECIPES[name], platform)


def test_programs_have_no_host_transfer(named_programs):
    *_, train, evaluate = named_programs
    assert not re.search("callback|infeed|outfeed|stablehlo.send|stablehlo.recv", train + evaluate)


def test_programs_have_minimal_convolution_count(named_programs):
    recipe, _, train, evaluate = named_programs
    forward_count = sum(row.name.startswith("Conv") for row in jd.summary(recipe).rows)
    backward_count = 0 if recipe.has_fixed_features else max(0, 2 * forward_count - 1)  # the images need no gradient
    assert evaluate.count("stablehlo.convolution") == forward_count
    assert train.count("stablehlo.convolution") == forward_count + backward_count


def test_programs_gather_pixels_only_for_gpu_augmentation(named_programs):
    recipe, platform, train, evaluate = named_programs
    gathers_pixels = count_max_gather_indices(train + evaluate) > recipe.batch_size
    assert gathers_pixels == (platform == "gpu" and bool(recipe.augment))


def test_programs_have_no_scatter(named_programs):
    *_, train, evaluate = named_programs
    assert "scatter" not in re.sub(r"loc\(.*", "", train + evaluate)


def test_programs_have_no_cpu_optimizations(named_programs):
    *_, train, evaluate = named_programs
    assert find_cpu_optimizations(train + evaluate) == set()


@pytest.mark.parametrize("platform", [*ACCELERATORS, "cpu"])
def test_augmented_programs_have_barriers_and_hwnc_transposes_only_on_cpu(platform):
    expected = {"barrier", "HWNC transpose"} if platform == "cpu" else set()
    assert [find_cpu_optimizations(text) for text in lower_programs(AUGMENTED_RECIPE, platform)] == [expected] * 2


@pytest.mark.parametrize("platform", ACCELERATORS)
def test_streaming_bfloat16_programs_convolve_in_bfloat16(platform):
    for text in lower_programs(jd.recipe("kannada-cnn", precision="bfloat16"), platform, is_streaming=True):
        convolutions = re.findall("stablehlo.convolution.*", text)
        assert convolutions and all(line.endswith("bf16>") or "xbf16> loc" in line for line in convolutions)
