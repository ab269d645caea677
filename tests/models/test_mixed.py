"""Linen modules and functions in a tuple of built-in layers."""

import re

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxdigits as jd
from tests.support.numerics import assert_trees_close
from tests.support.training import fit, init_kernel

IMAGES = np.random.default_rng(0).normal(size=(16, 4, 4, 1)).astype("f4")
LABELS = np.arange(16) % 2
DATA = jd.Dataset(IMAGES, LABELS)
RECIPE = jd.Recipe(batch_size=8, epochs=2, validation=0, optimizer=jd.Optimizer("sgd", 0.1))
LAYERS = (
    jd.Conv(4, 1),
    jd.Residual((nn.Dense(4, kernel_init=init_kernel), nn.BatchNorm(momentum=0.5))),
    nn.gelu,
    nn.Dropout(0.5),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(RECIPE, DATA, model=LAYERS, out=tmp_path_factory.mktemp("mixed"))


def test_step_equals_that_of_equivalent_built_in_layers():
    def compute_state(normalization):
        layers = jd.Conv(4, 1), jd.BatchNorm(), jd.Residual((normalization, jd.Dropout(0.5)), activation="tanh")
        learner = jd.Learner(RECIPE.replace(model=layers), DATA, lowering="native")
        return jax.jit(lambda key: learner.step(learner.init(key), jd.Batch(IMAGES, LABELS)))(jax.random.key(0))

    assert_trees_close(compute_state(nn.LayerNorm()), compute_state(jd.LayerNorm()), atol=1e-4)


def test_linen_layers_are_in_training_mode_only_in_training(run):
    assert abs(run.weights.stats["batch_stats"]["BatchNorm_0"]["var"] - 1).min() > 0.1
    model, variables = jd.Learner(run.recipe, run.problem).model, run.weights.variables
    apply = jax.jit(lambda key: model.apply_training(variables, IMAGES, key, jd.Context(True)).outputs)
    assert abs(apply(jax.random.key(0)) - apply(jax.random.key(1))).max() > 0.1
    outputs = jd.layer_outputs(run, IMAGES)
    np.testing.assert_array_equal(outputs["Dropout_0"], outputs["gelu_0"])
    normalize = nn.BatchNorm(use_running_average=True).apply
    expected = normalize({name: each["BatchNorm_0"] for name, each in variables.items()}, outputs["Dense_0"])
    np.testing.assert_allclose(outputs["BatchNorm_0"], expected, atol=1e-5)


def test_recipe_keeps_identity_of_layers():
    recipe = RECIPE.replace(model=list(LAYERS))
    assert recipe.replace(seed=1).model is recipe.model  # `vectorize` groups trials by it


def test_load_needs_layers_again(run):
    assert jd.load(run.path, model=LAYERS).weights_sha256 == run.weights_sha256
    with pytest.raises(jd.UserError, match=r"load\(path, model=...\)"):
        jd.load(run.path)


def test_summary_numbers_built_in_and_linen_layers_together(run):
    assert [(row.name, row.parameters) for row in jd.summary(run).rows[1:]] == [
        *(("Conv_0", 8), ("Dense_0", 20), ("BatchNorm_0", 8), ("Residual_0", 0)),
        *(("gelu_0", 0), ("Dropout_0", 0), ("Dense_1", 130)),
    ]


def test_only_hidden_layers_use_half_precision(run):
    learner = jd.Learner(run.recipe.replace(precision="bfloat16"), run.problem)
    program = str(jax.make_jaxpr(learner.outputs)(run.weights, IMAGES))
    assert re.findall(r":(\w+)\[[\d,]+\] = (?:conv_general|dot_general)", program) == ["bf16", "bf16", "f32"]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ((nn.GroupNorm(3),), r"GroupNorm fails on examples of shape \(4, 4, 1\)"),
        ((lambda x: x.sum(0),), "first axis is the batch axis"),
        ((nn.LayerNorm(), jd.Conv(0)), r"model\.1\.filters"),
    ],
)
def test_fit_rejects_invalid_layers(layers, message):
    with pytest.raises(jd.UserError, match=message):
        fit(RECIPE, DATA, model=layers)
