"""An `(init, apply)` pair as `model`."""

from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdigits as jd
from tests.support.training import fit, init_kernel

FEATURES = np.random.default_rng(0).normal(size=(32, 3)).astype("f4")
LABELS = (FEATURES[:, 0] > 0).astype(int)
DATA = jd.Dataset(FEATURES, LABELS)
RECIPE = jd.Recipe(batch_size=16, epochs=2, validation=0, scaling="none", optimizer=jd.Optimizer("sgd", 0.1))


@jax.tree_util.register_dataclass
@dataclass
class Mlp:
    """Like an Equinox module, it has leaves that are not trainable, and leaves that are not arrays."""

    kernels: list[jax.Array]
    permutation: jax.Array
    activation: Any


def init_mlp(key, x):
    kernels = [init_kernel(key, (x.shape[1], 8)), init_kernel(key, (8, 2))]
    return Mlp(kernels, jnp.array([2, 0, 1]), jnp.tanh), {"mean": jnp.zeros(8), "step_count": 0}


def apply_mlp(mlp, x, state, key, train):
    x = mlp.activation(x[:, mlp.permutation] @ mlp.kernels[0])
    if train:
        state = {"mean": x.mean(0), "step_count": state["step_count"] + 1}
        x = 2 * x * jax.random.bernoulli(key, 0.5, x.shape)
    return (x - state["mean"]) @ mlp.kernels[1], state


def init_linear(key, x):
    return init_kernel(key, (x.shape[1], 2))


def apply_linear(kernel, x):
    return x @ kernel


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(RECIPE, DATA, model=(init_mlp, apply_mlp), out=tmp_path_factory.mktemp("pair"))


def test_loaded_run_predicts_as_apply_in_inference_mode(run):
    loaded = jd.load(run.path, model=(init_mlp, apply_mlp))
    mlp, state = loaded.weights.params["kernels"], loaded.weights.stats["state"]
    assert state["step_count"] == 4
    mlp = Mlp([mlp["0"], mlp["1"]], loaded.weights.stats["constants"]["permutation"], np.tanh)
    expected = jax.nn.softmax(apply_mlp(mlp, FEATURES, state, None, train=False)[0])
    np.testing.assert_allclose(jd.predict(loaded, FEATURES).probabilities, expected, atol=1e-5)


def test_restore_returns_structure_of_init(run):
    mlp, state = jd.Learner(run.recipe, run.problem).model.restore(run.weights.variables)
    assert (type(mlp), mlp.activation, state["step_count"]) == (Mlp, jnp.tanh, 4)
    np.testing.assert_array_equal(mlp.kernels[1], run.weights.params["kernels"]["1"])


def test_resumed_run_equals_uninterrupted_run(run, tmp_path):
    fit(RECIPE, DATA, model=(init_mlp, apply_mlp), epochs=1, out=tmp_path)
    resumed = fit(RECIPE, DATA, model=(init_mlp, apply_mlp), out=tmp_path, resume=True)
    assert resumed.weights_sha256 == run.weights_sha256


def test_summary_has_one_row_for_apply(run):
    assert [(row.name, row.parameters, row.flops) for row in jd.summary(run).rows[1:]] == [("apply", 40, 80)]


def test_losses_in_state_are_added_to_objective():
    def apply_penalized(kernel, x, state):
        return x @ kernel, {"losses": {"norm": 3 * kernel**2}}

    def compute_loss(kernel):
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(FEATURES @ kernel, LABELS)
        return cross_entropy.mean() + 3 * (kernel**2).mean()

    learner = jd.Learner(RECIPE.replace(model=(lambda key, x: (init_linear(key, x), {}), apply_penalized)), DATA)
    state = jax.jit(learner.init)(jax.random.key(0))
    expected = state.params["value"] - 0.1 * jax.jit(jax.grad(compute_loss))(state.params["value"])
    actual = jax.jit(learner.step)(state, jd.Batch(FEATURES, LABELS))[0].params["value"]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": (lambda key: key, apply_linear)}, r"init\(key, x\) fails"),
        ({"model": (init_linear, lambda kernel, x, rng: x @ kernel)}, r"apply\(params, x, ...\) fails.*'rng'"),
        ({"model": (init_linear, apply_mlp)}, r"`init` must return \(params, state\)"),
        ({"model": (init_linear, lambda kernel, x: (x @ kernel, x))}, "loss ignores `auxiliary`"),
        (
            {"model": (lambda key, x: (init_linear(key, x), x), lambda kernel, x, state: (x @ kernel, x))},
            r"state.value had shape \(1, 3\)",
        ),
        ({"model": (nn.Dense(2).init, nn.Dense(2).apply)}, "Pass the module itself"),
        ({"model": (init_linear, apply_linear), "precision": "bfloat16"}, "Remove precision"),
    ],
)
def test_fit_rejects_invalid_pair(settings, message):
    with pytest.raises(jd.UserError, match=message):
        fit(RECIPE, DATA, **settings)
