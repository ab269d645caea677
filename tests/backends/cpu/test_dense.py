import jax.numpy as jnp
import numpy as np
import pytest

from jaxdigits.backends.cpu.dense import matmul
from tests.support.numerics import assert_trees_close, compute_value_and_vjp


@pytest.mark.parametrize(("input_dim", "output_dim"), [(40, 3), (3, 40), (20, 20)])
def test_matmul_matches_jnp(input_dim, output_dim):
    rng = np.random.default_rng(0)
    operands = [rng.normal(size=shape).astype("f4") for shape in ((5, input_dim), (input_dim, output_dim))]
    actual = compute_value_and_vjp(lambda x, kernel: matmul(x, kernel, None), *operands)
    assert_trees_close(actual, compute_value_and_vjp(jnp.matmul, *operands), rtol=1e-5, atol=1e-5)
