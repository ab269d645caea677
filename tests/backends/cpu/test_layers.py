import jax
import numpy as np

from jaxdigits import Context
from jaxdigits.backends.cpu.layers import apply_layer
from jaxdigits.backends.fusion import BiasActivation
from tests.support.numerics import compute_value_and_vjp


def apply_relu(x):
    return apply_layer(BiasActivation("relu"), x, {}, Context())


def test_relu_matches_jax_at_zero():
    x = np.float32([[-2, -0.0, 0, 1e-30, 3]])
    np.testing.assert_array_equal(compute_value_and_vjp(apply_relu, x), compute_value_and_vjp(jax.nn.relu, x))


def test_relu_propagates_nan():
    assert np.isnan(jax.jit(apply_relu)(np.float32([[np.nan]])))
