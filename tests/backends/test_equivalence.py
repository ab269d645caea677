"""Every backend computes what the reference `layers.graph.apply_layers` does, on random architectures."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdigits import AvgPool, BatchNorm, Context, Conv, Dense, Dropout, Flatten, GlobalPool, LayerNorm, Pool, Residual
from jaxdigits.backends import BACKENDS
from jaxdigits.backends.cpu import executor
from jaxdigits.layers import graph
from tests.support.numerics import assert_trees_close

ARCHITECTURE_COUNT, EXAMPLE_COUNT = 3, 5


def sample_architectures(seed):
    """Distribute one block of each type over the architectures, so that each rewrite of a backend is exercised."""
    rng = np.random.default_rng(seed)

    def choose_value(*values):
        return values[rng.integers(len(values))]

    def sample_activation():
        return choose_value("relu", "tanh", "sigmoid", "none")

    def sample_conv(activation=None, filters=None, stride=1):
        filters, size, bias = filters or choose_value(3, 8, 9), choose_value(1, 2, 3), choose_value(True, False)
        return Conv(filters, size, stride, "same", activation or sample_activation(), bias)

    def sample_pool():
        return choose_value(Pool(2), Pool(3, 2, 1), Pool(2, 1))

    def sample_batchnorm():
        return BatchNorm(choose_value(0.5, 0.99), activation=sample_activation())

    blocks = [
        [sample_conv("tanh"), sample_pool()],
        [sample_conv("none"), sample_batchnorm(), sample_pool()],
        [sample_conv("relu"), sample_batchnorm(), sample_pool()],
        [sample_conv(stride=2), Dropout(0.3)],
        [Residual((sample_conv(filters=8), sample_batchnorm()), (Conv(8, 1),), sample_activation())],
        [Residual((sample_conv(filters=4), Pool(2), Dropout(0.3)), (Conv(4, 1), Pool(2)), sample_activation())],
    ]
    heads = [[GlobalPool()], [Flatten(), sample_batchnorm(), Dropout(0.3)], [Dense(20, sample_activation())]]
    block_indices = rng.permutation(len(blocks)).reshape(ARCHITECTURE_COUNT, -1)
    return [
        [*(layer for index in indices for layer in blocks[index]), *head, Dense(3, "none")]
        for indices, head in zip(block_indices, heads, strict=True)
    ]


SEPARABLE_ARCHITECTURE = [  # GELU and SiLU are not monotonic, so they must stay before a max pooling
    *(Conv(4, 1, activation="gelu"), Pool(2, 1)),
    *(Conv(4, 2, activation="none", groups=4), BatchNorm(activation="silu"), Pool(2, 1)),
    *(Conv(6, 1, groups=2), AvgPool(), LayerNorm(activation="gelu"), Dense(3, "none")),
]
ARCHITECTURES = [*sample_architectures(seed=0), SEPARABLE_ARCHITECTURE]


@cache
def compute_results(apply_layers, architecture_index, is_training):
    """Return the outputs, the updated state, and the gradients of the inputs and parameters, for seeded arrays."""
    rng = np.random.default_rng(architecture_index)
    x = rng.normal(size=(EXAMPLE_COUNT, *rng.integers(8, 13, 2), rng.integers(1, 4))).astype("f4")
    nodes = graph.infer_shapes(ARCHITECTURES[architecture_index], x.shape[1:])

    def init_arrays():
        all_nodes = list(graph.walk_nodes(nodes))
        params = {node.name: node.layer.init_params(jnp.uint32(0), node.input_shape, "keras") for node in all_nodes}
        return params, {node.name: node.layer.init_state(node.input_shape) for node in all_nodes}

    param_shapes, state_shapes = jax.eval_shape(init_arrays)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.4, leaf.shape).astype("f4"), param_shapes)
    state = jax.tree.map(lambda leaf: rng.uniform(0.5, 2, leaf.shape).astype("f4"), state_shapes)
    context = Context(True, jnp.arange(EXAMPLE_COUNT, dtype="u4")) if is_training else Context()
    cotangent = rng.normal(size=(EXAMPLE_COUNT, 3)).astype("f4")

    def compute_loss(x, params):
        outputs, updated = apply_layers(nodes, {name: params[name] | state[name] for name in params}, x, context)
        return jnp.vdot(outputs, cotangent), (outputs, updated)

    gradients, (outputs, updated) = jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(x, params)
    return jax.device_get({"outputs": outputs, "state": updated, "gradients": gradients})


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_training", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("architecture_index", range(len(ARCHITECTURES)))
def test_backend_matches_reference(monkeypatch, architecture_index, is_training, backend):
    if (architecture_index + is_training) % 2:  # each architecture is chunked in one of its two modes
        monkeypatch.setattr(executor, "MAX_UNCHUNKED_ELEMENTS", 0)
        monkeypatch.setattr(executor, "CHUNK_ELEMENTS", 0)
    actual = compute_results(BACKENDS[backend].apply_layers, architecture_index, is_training)
    expected = compute_results(graph.apply_layers, architecture_index, is_training)
    assert abs(expected["gradients"][0]).max() > 1e-3
    assert_trees_close(actual, expected, atol=5e-5, scaled_atol=5e-5)  # a bias before BatchNorm has a gradient of 0
