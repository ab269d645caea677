import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdigits import BatchNorm, Conv, Dense, Dropout, Network, Pool
from jaxdigits.backends.cpu import executor
from tests.support.numerics import assert_trees_close


def trace_gradient(module, variables, x):
    def compute_loss(params):
        seeds = np.arange(len(x), dtype="u4")
        y, state = module.apply(variables | {"params": params}, x, train=True, seeds=seeds, mutable="batch_stats")
        return jnp.sin(y).sum(), (y, state)

    return jax.jit(jax.grad(compute_loss, has_aux=True)).trace(variables["params"])


@pytest.mark.parametrize(
    ("layers", "example_count", "chunk_size"),
    [
        ((Conv(8), Dropout(0.3), Conv(4), Pool(), Dropout(0.3), Dense(5), Dropout(0.3)), 7, 3),
        ((Conv(8), BatchNorm(), Conv(8, 1, padding="same"), Pool(), BatchNorm(), Dense(5)), 5, 2),
    ],
    ids=["dropout", "batchnorm"],
)
def test_chunking_with_remainder_matches_unchunked_result(monkeypatch, layers, example_count, chunk_size):
    x = np.random.default_rng(0).normal(size=(example_count, 9, 8, 2)).astype("f4")
    monkeypatch.setattr(executor, "MAX_UNCHUNKED_ELEMENTS", 0)
    monkeypatch.setattr(executor, "CHUNK_ELEMENTS", chunk_size * 7 * 6 * 8)
    variables = jax.jit(Network(layers, "pytorch").init)(jax.random.key(0), x)
    programs = [trace_gradient(Network(layers, lowering=backend), variables, x) for backend in ("tuned", "native")]
    assert ["scan" in str(program.jaxpr) for program in programs] == [True, False]
    actual, expected = (program.lower().compile()(variables["params"]) for program in programs)
    assert_trees_close(actual, expected, rtol=2e-5, scaled_atol=2e-5)
