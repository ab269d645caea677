"""A small residual network, compared with the same network in Flax's own layers."""

from functools import cache

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits import BatchNorm, Conv, Dense, GlobalPool, Network, Pool, Residual
from jaxdigits.backends.cpu import executor
from jaxdigits.distributed.sharding import BatchSharding
from tests.support.numerics import assert_trees_close

LAYERS = (
    Conv(8, padding=1, activation="none", bias=False),
    BatchNorm(activation="relu"),
    Pool(3, stride=2, padding=1),
    Residual(
        (Conv(12, stride=2, padding=1, activation="none", bias=False), BatchNorm()),
        shortcut=(Conv(12, 1, stride=2, activation="none"),),
    ),
    Residual((Conv(12, 1, bias=False),), activation="tanh"),
    GlobalPool(),
    Dense(3, "none"),
)
IMAGES = np.random.default_rng(0).normal(size=(6, 12, 9, 3)).astype("f4")


class ReferenceResNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train, epsilon=1e-3)(nn.Conv(8, (3, 3), padding=1, use_bias=False)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        body = nn.BatchNorm(not train, epsilon=1e-3)(nn.Conv(12, (3, 3), 2, padding=1, use_bias=False)(x))
        x = nn.relu(body + nn.Conv(12, (1, 1), 2)(x))
        x = nn.tanh(x + nn.relu(nn.Conv(12, (1, 1), use_bias=False)(x)))
        return nn.Dense(3)(x.mean((1, 2)))


@cache
def generate_variables():
    shapes, rng = jax.eval_shape(Network(LAYERS).init, jax.random.key(0), IMAGES), np.random.default_rng(1)
    return {
        "params": jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype("f4"), shapes["params"]),
        "batch_stats": jax.tree.map(lambda leaf: rng.uniform(0.5, 2, leaf.shape).astype("f4"), shapes["batch_stats"]),
    }


@cache
def compute_gradients_and_outputs(module, train):
    variables = generate_variables()

    def compute_loss(params):
        y, _ = module.apply(variables | {"params": params}, IMAGES, train=train, mutable="batch_stats")
        return jnp.sin(y).sum(), y

    return jax.jit(jax.grad(compute_loss, has_aux=True))(variables["params"])


@pytest.mark.parametrize(("backend", "train"), [("tuned", True), ("tuned", False), ("native", True)])
def test_residual_network_matches_flax(monkeypatch, backend, train):
    monkeypatch.setattr(executor, "MAX_UNCHUNKED_ELEMENTS", 0)
    monkeypatch.setattr(executor, "CHUNK_ELEMENTS", 4 * 12 * 9 * 8)
    actual = compute_gradients_and_outputs(Network(LAYERS, lowering=backend), train)
    assert_trees_close(actual, compute_gradients_and_outputs(ReferenceResNet(), train), scaled_atol=2e-5)


def test_residual_synchronizes_batchnorm_across_devices():
    variables = generate_variables()

    def apply_network(x, axis_name=None):
        return Network(LAYERS).apply(variables, x, train=True, sharding=BatchSharding(axis_name), mutable="batch_stats")

    expected_outputs, expected_state = jax.device_get(jax.jit(apply_network)(IMAGES))
    apply_to_shards = jax.pmap(lambda x: apply_network(x, "devices"), "devices", devices=jax.devices("cpu")[:2])
    outputs, states = jax.device_get(apply_to_shards(IMAGES.reshape(2, 3, *IMAGES.shape[1:])))
    np.testing.assert_allclose(np.concatenate(outputs), expected_outputs, atol=1e-5)
    assert_trees_close(states, jax.tree.map(lambda leaf: np.stack([leaf, leaf]), expected_state), atol=1e-5)
    assert expected_state["batch_stats"]["BatchNorm_1"]["count"] == variables["batch_stats"]["BatchNorm_1"]["count"] + 1


def test_summary_lists_layers_inside_residual():
    summary = jd.summary(jd.Recipe(model=LAYERS[:-1], usual_shape=IMAGES.shape[1:], usual_classes=3))
    expected = jax.eval_shape(lambda: ReferenceResNet().init(jax.random.key(0), IMAGES, False))["params"]
    assert summary.parameters == sum(leaf.size for leaf in jax.tree.leaves(expected))
    assert [row.name for row in summary.rows[4:8]] == ["Conv 12 3x3", "BatchNorm", "Conv 12 1x1", "Residual sum"]


def test_residual_round_trips_through_toml_override_and_dict(tmp_path):
    (tmp_path / "blocks.toml").write_text(
        """
        [[model]]
        kind = "residual"
        body = [{ kind = "conv", filters = 4, padding = 1, bias = false }, { kind = "batchnorm" }]
        shortcut = [{ kind = "conv", filters = 4, size = 1 }]
        """
    )
    recipe = jd.recipe(tmp_path / "blocks.toml", **{"model.0.body.0.activation": "none"})
    assert recipe.model == (Residual((Conv(4, padding=1, activation="none", bias=False), BatchNorm()), (Conv(4, 1),)),)
    assert jd.Recipe().replace(recipe.to_dict()) == recipe
