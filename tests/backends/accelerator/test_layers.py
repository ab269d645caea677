"""The accelerator backend's layers, against stock Flax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import jaxdigits as jd
from jaxdigits.backends.accelerator.pooling import ArgmaxPool
from jaxdigits.distributed.sharding import BatchSharding

RANDOM = np.random.default_rng(0)


def compute_value_and_gradients(function, *arguments):
    def compute(*arguments):
        value, pullback = jax.vjp(function, *arguments)
        return value, pullback(jnp.cos(jnp.arange(value.size, dtype=value.dtype)).reshape(value.shape))

    return jax.tree.leaves(jax.jit(compute)(*arguments))


@settings(max_examples=6, derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate])
@given(st.integers(2, 4), st.integers(1, 4), st.integers(0, 1), st.integers(4, 9), st.integers(4, 9))
@example(2, 2, 0, 7, 6)
@example(3, 2, 1, 8, 7)
def test_argmax_pool_matches_flax_with_ties(size, stride, padding, height, width):
    x = RANDOM.integers(-3, 0, (2, height, width, 3)).astype("f4")
    actual = compute_value_and_gradients(lambda x: ArgmaxPool(size, stride, padding)(x, {}, jd.Context()), x)
    expected = compute_value_and_gradients(
        lambda x: nn.max_pool(x, (size,) * 2, (stride,) * 2, [(padding,) * 2] * 2), x
    )
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [(6, 5), (6, 3, 4, 5)])
def test_closed_form_batch_norm_matches_flax_on_padded_shards(shape):
    x = RANDOM.normal(1, 2, shape).astype("f4")
    params = {"scale": RANDOM.uniform(0.5, 2, 5).astype("f4"), "bias": RANDOM.normal(size=5).astype("f4")}
    network = jd.Network((jd.BatchNorm(),))
    variables = network.init(jax.random.key(0), x)

    def compute_shard_loss(params, x, weights):
        inputs, sharding = variables | {"params": {"BatchNorm_0": params}}, BatchSharding("devices", weights)
        y, _ = network.apply(inputs, x, train=True, sharding=sharding, mutable="batch_stats")
        return (jnp.sin(y).reshape(len(y), -1).sum(1) * (weights > 0)).sum()

    def compute_stock_loss(params, x):
        return jnp.sin(nn.BatchNorm(False, epsilon=1e-3).apply({"params": params}, x, mutable="batch_stats")[0]).sum()

    shards = np.concatenate([x, np.full_like(x[:2], 99)]).reshape(2, 4, *shape[1:])
    weights = np.float32([[1, 1, 1, 1], [1, 1, 0, 0]]) * 8 / 6
    compute = jax.vmap(jax.value_and_grad(compute_shard_loss, (0, 1)), (None, 0, 0), axis_name="devices")
    losses, (grad_params, grad_x) = jax.jit(compute)(params, shards, weights)
    actual = losses.sum(), jax.tree.map(lambda leaf: leaf.sum(0), grad_params), np.concatenate(grad_x)[:6]
    expected = jax.jit(jax.value_and_grad(compute_stock_loss, (0, 1)))(params, x)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)
