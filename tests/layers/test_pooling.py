import flax.linen as nn
import numpy as np
import pytest

from jaxdigits import AvgPool, Context, Pool
from tests.support.numerics import assert_trees_close, compute_value_and_vjp


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, None, 0), (3, None, 0), (3, 2, 1), (3, 1, 0), (2, 3, 1)])
def test_pool_matches_flax_with_ties(size, stride, padding):
    x = np.random.default_rng(0).integers(-4, 0, (3, 8, 7, 2)).astype("f4")  # negative, so zero padding would show
    layer, strides = Pool(size, stride, padding), (stride or size,) * 2
    expected = compute_value_and_vjp(lambda x: nn.max_pool(x, (size, size), strides, [(padding, padding)] * 2), x)
    assert_trees_close(compute_value_and_vjp(lambda x: layer(x, {}, Context()), x), expected, atol=1e-6)
    assert layer.compute_output_shape(x.shape[1:]) == expected[0].shape[1:]


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, None, 0), (3, 2, 1)])
def test_avg_pool_matches_flax(size, stride, padding):
    x = np.random.default_rng(0).normal(size=(3, 8, 7, 2)).astype("f4")
    layer, strides = AvgPool(size, stride, padding), (stride or size,) * 2
    expected = compute_value_and_vjp(lambda x: nn.avg_pool(x, (size, size), strides, [(padding, padding)] * 2), x)
    assert_trees_close(compute_value_and_vjp(lambda x: layer(x, {}, Context()), x), expected, atol=1e-6)
    assert layer.compute_output_shape(x.shape[1:]) == expected[0].shape[1:]
