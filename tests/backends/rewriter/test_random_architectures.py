"""Rewritten random Linen networks against the same networks as written."""

import random
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from jaxdigits.backends.rewriter import analyze_function, rewrite_function
from jaxdigits.distributed.sharding import BATCH_SHARDED, make_mesh
from tests.support.numerics import assert_trees_close

SEEDS = range(5)
ACTIVATIONS = nn.relu, nn.gelu, nn.silu, nn.leaky_relu, nn.elu, nn.softplus, nn.hard_swish, jnp.tanh


def apply_conv(rng, x):
    size, stride = rng.choice([1, 2, 3, 3, 5]), rng.choice([1, 1, 2])
    padding = rng.choice(["SAME", "CIRCULAR", [(size - 1, 0), (size // 2, size - 1)]])
    return nn.Conv(rng.choice([4, 8, 12]), (size, size), stride, padding, use_bias=rng.random() < 0.5)(x)


def apply_special_conv(rng, x):
    options = [{"feature_group_count": x.shape[-1]}] * 3 + [{"kernel_dilation": 2}, {"feature_group_count": 2}]
    return nn.Conv(x.shape[-1], (3, 3), rng.choice([1, 2]), **rng.choice(options))(x)


def apply_pool(rng, x):
    size, stride = rng.choice([2, 3]), rng.choice([1, 2, 3])
    padding = rng.choice(["SAME", "VALID"]) if min(x.shape[1:3]) >= size else "SAME"
    return rng.choice([nn.max_pool, nn.max_pool, nn.avg_pool])(x, (size, size), (stride, stride), padding)


def apply_normalization(rng, x):
    batch_norm = partial(nn.BatchNorm, use_running_average=False)
    options = [batch_norm, batch_norm, partial(nn.BatchNorm, True), nn.LayerNorm, partial(nn.GroupNorm, 1)]
    return rng.choice(ACTIVATIONS)(rng.choice(options)(epsilon=0.1)(x))


def apply_residual(rng, x):
    return x + apply_normalization(rng, nn.Conv(x.shape[-1], (3, 3))(x))


def apply_squeeze_excitation(rng, x):
    return x * nn.sigmoid(nn.Dense(x.shape[-1])(x.mean((1, 2), keepdims=True)))


def apply_concatenation(rng, x):
    return jnp.concatenate([x, rng.choice(ACTIVATIONS)(nn.Dense(4)(x))], axis=-1)


def apply_dropout(rng, x):
    return nn.Dropout(0.25, rng.choice([(), (1, 2), (1, 2, 3)]), deterministic=False)(x)


def apply_unknown_operation(rng, x):
    return rng.choice([jnp.flip, partial(jnp.cumsum, axis=2), lambda x: x.swapaxes(1, 2), nn.softmax])(x)


BLOCKS = (
    *[apply_conv, apply_pool, apply_normalization, apply_residual] * 2,
    *[apply_special_conv, apply_squeeze_excitation, apply_concatenation, apply_dropout, apply_unknown_operation],
)


class RandomNetwork(nn.Module):
    seed: int

    @nn.compact
    def __call__(self, x):
        rng = random.Random(self.seed)
        x = apply_conv(rng, x)
        for block in rng.sample(BLOCKS, 5):
            x = block(rng, x)
        return nn.Dense(3)(rng.choice([x.reshape(len(x), -1), x.mean((1, 2)), x.max((1, 2))]))


def compute_outputs_and_gradients(apply, variables, x):
    def compute_loss(params, x):
        outputs, state = apply(variables | {"params": params}, x)
        return jnp.sin(outputs).sum(), (outputs, state)

    return jax.device_get(jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(variables["params"], x))


@pytest.mark.parametrize("seed", SEEDS)
def test_rewrite_preserves_values_and_gradients(seed):
    backend, device_count = [("tuned", 1), ("tuned", 4), ("tuned", 2), ("native", 2), ("tuned", 1)][seed % 5]
    generator, network = np.random.default_rng(seed), RandomNetwork(seed)
    x = generator.normal(size=(4, *generator.integers(6, 12, 2), generator.choice([1, 3, 8]))).astype("f4")
    shapes = jax.eval_shape(network.init, jax.random.key(0), x)

    def generate_variable(path, leaf):
        values = generator.normal(size=leaf.shape) / np.sqrt(np.prod(leaf.shape[:-1]))
        return (abs(values) if path[-1].key == "var" else values).astype("f4")

    variables = jax.tree.map_with_path(generate_variable, shapes)
    apply = partial(network.apply, rngs={"dropout": jax.random.key(1)}, mutable="batch_stats")
    assert backend == "native" or analyze_function(apply, backend, variables, x).replaced_count

    sharded_x = jax.device_put(x, NamedSharding(make_mesh(jax.devices()[:device_count]), BATCH_SHARDED))
    gradients, outputs = compute_outputs_and_gradients(rewrite_function(apply, backend), variables, sharded_x)
    expected_gradients, expected_outputs = compute_outputs_and_gradients(apply, variables, x)
    assert_trees_close(outputs, expected_outputs, atol=1e-5, scaled_atol=1e-4)
    # A bias before a normalization has a gradient of zero, up to the rounding error of the other gradients.
    atol = 1e-5 * max(abs(leaf).max() for leaf in jax.tree.leaves(expected_gradients))
    assert_trees_close(gradients, expected_gradients, atol=atol, scaled_atol=2e-4)
