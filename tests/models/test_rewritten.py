"""A custom Linen module in `Learner` and `fit`, with and without the rewriter."""

from functools import partial, partialmethod

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxdigits as jd
from jaxdigits.core.compiled_steps import CompiledSteps
from jaxdigits.core.probes import compile_probes
from jaxdigits.distributed.sharding import BATCH_AXIS, BATCH_SHARDED, REPLICATED, make_mesh
from tests.support.numerics import assert_trees_close

X = np.random.default_rng(0).normal(size=(16, 6, 6, 1)).astype("f4")
DATA = jd.Dataset(X, np.arange(16) % 3)
BATCH = jd.Batch(X[:8], np.arange(8) % 3)


class Cnn(nn.Module):
    training_dilation: int = 1

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(8, (3, 3), kernel_dilation=self.training_dilation if train else 1, use_bias=False)(x)
        x = nn.max_pool(nn.relu(nn.BatchNorm(not train)(x)), (2, 2), (2, 2))
        x = x + nn.silu(nn.Conv(8, (3, 3))(nn.Dropout(0.25, deterministic=not train)(x)))
        return nn.Dense(3)(x.mean((1, 2)))


class NnxCnn(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(1, 3, (3, 3), use_bias=False, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)

    def __call__(self, x):
        return nnx.max_pool(nnx.gelu(self.norm(self.conv(x))), (2, 2), (2, 2)).mean((1, 2))


def init_kernel(key, x):
    return {"kernel": jax.random.normal(key, (3, 1, 3, 3))}


def apply_kernel(params, x):
    return jax.nn.silu(jax.lax.conv(x.transpose(0, 3, 1, 2), params["kernel"], (1, 1), "SAME")).mean((2, 3))


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(x.reshape(len(x), -1))


def make_recipe(module):
    settings = {"optimizer": "sgd", "batch_size": 8, "epochs": 2, "augment": None, "validation": 0}
    return jd.recipe("mnist-cnn", model=module, **settings)


def format_step(learner):
    return str(jax.make_jaxpr(learner.step)(jax.eval_shape(learner.init, jax.random.key(0)), BATCH))


@pytest.fixture(scope="module")
def native_step():
    """The initial state, and the result of one step of the module as written."""
    learner = jd.Learner(make_recipe(Cnn()), DATA, lowering="native")
    state = jax.jit(learner.init)(jax.random.key(0))
    return jax.device_get((state, jax.jit(learner.step)(state, BATCH)))


@pytest.mark.parametrize(
    ("module", "options", "lowering", "uses_device_loop", "has_xla_convolution", "has_xla_pooling"),
    [
        (Cnn(), {}, "tuned", True, False, False),
        (Cnn(training_dilation=2), {}, "tuned", False, True, False),
        (Cnn(), {"lowering": "native"}, "native", False, True, True),
        (Cnn(), {"platform": "gpu"}, "native", False, True, False),
        (Mlp(), {}, "native", True, False, False),
    ],
)
def test_learner_reports_what_runs(module, options, lowering, uses_device_loop, has_xla_convolution, has_xla_pooling):
    learner = jd.Learner(make_recipe(module), DATA, **options)
    text = format_step(learner)
    assert learner.lowering == lowering
    assert CompiledSteps(learner, make_mesh(jax.devices()[:1])).uses_device_loop == uses_device_loop
    assert ("conv_general_dilated" in text, "select_and_scatter" in text) == (has_xla_convolution, has_xla_pooling)


def test_probes_use_module_as_written(native_step):
    """Their outputs are stored, so they must not depend on the backend."""
    weights, learners = (
        native_step[0].weights,
        [jd.Learner(make_recipe(Cnn()), DATA, lowering=each) for each in ("tuned", "native")],
    )
    assert_trees_close(*(compile_probes(learner, weights, training=False)(weights) for learner in learners))


@pytest.mark.parametrize("transformation", ["vmap", "shard_map"])
def test_step_equals_native_step_under_transformation(transformation, native_step):
    (state, expected), step = native_step, jd.Learner(make_recipe(Cnn()), DATA).step
    if transformation == "vmap":
        stacked = jax.jit(jax.vmap(step, (0, None)))(jax.tree.map(lambda leaf: np.stack([leaf] * 2), state), BATCH)
        actual = jax.tree.map(lambda leaf: leaf[1], jax.device_get(stacked))
    else:
        mesh, specs = make_mesh(jax.devices()[:2]), {"in_specs": (REPLICATED, BATCH_SHARDED), "out_specs": REPLICATED}
        actual = jax.jit(jax.shard_map(partial(step, axis_name=BATCH_AXIS), mesh=mesh, **specs))(state, BATCH)
    assert_trees_close(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "model",
    [NnxCnn, (init_kernel, apply_kernel), (jd.Conv(3), nn.Dropout(0.25), jd.Dropout(0.25))],
    ids=["nnx", "pair", "mixed"],
)
def test_step_equals_native_step_for_other_kinds_of_model(model):
    tuned, native = (jd.Learner(make_recipe(model), DATA, lowering=each) for each in ("tuned", "native"))
    assert "conv_general_dilated" not in format_step(tuned)
    state = jax.jit(tuned.init)(jax.random.key(0))
    assert_trees_close(jax.jit(tuned.step)(state, BATCH), jax.jit(native.step)(state, BATCH), rtol=1e-5, atol=1e-6)


def test_fit_on_two_devices_equals_module_as_written(monkeypatch):
    fit = partial(jd.fit, make_recipe(Cnn()), DATA, progress=False)
    actual = fit(devices=2)
    monkeypatch.setattr(jd.Learner, "__init__", partialmethod(jd.Learner.__init__, lowering="native"))
    expected = fit(devices=1)
    assert (actual.environment["lowering"], expected.environment["lowering"]) == ("tuned", "native")
    assert_trees_close(actual.weights, expected.weights, rtol=1e-4, atol=1e-6)
