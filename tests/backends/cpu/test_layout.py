import jax.numpy as jnp
import numpy as np
import pytest

from jaxdigits.backends.cpu.layout import apply_elementwise, compute_moments
from tests.support.numerics import assert_trees_close, compute_value_and_vjp

pytestmark = pytest.mark.parametrize("shape", [(5, 3, 4, 7), (4, 7)], ids=["HWNC", "NC"])


def sample_normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype("f4")


def test_apply_elementwise_broadcasts_per_channel_and_per_example(shape):
    def apply_affine(x, channel_scales, example_offsets):
        return x * channel_scales + example_offsets

    arguments = sample_normal(*shape), sample_normal(7), sample_normal(4, 1)
    actual = compute_value_and_vjp(lambda *arguments: apply_elementwise(apply_affine, *arguments), *arguments)
    assert_trees_close(actual, compute_value_and_vjp(apply_affine, *arguments), rtol=1e-5, atol=1e-5)


def test_compute_moments_returns_mean_and_mean_square(shape):
    x = sample_normal(*shape) + np.arange(7, dtype="f4")
    expected = compute_value_and_vjp(lambda x: jnp.stack([x, x**2]).reshape(2, -1, 4, 7).mean(1), x)
    assert_trees_close(compute_value_and_vjp(compute_moments, x), expected, rtol=1e-5, atol=1e-6)
