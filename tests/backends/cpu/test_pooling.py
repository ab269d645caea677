import flax.linen as nn
import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from jaxdigits.backends.cpu.layout import to_hwnc, to_nhwc
from jaxdigits.backends.cpu.pooling import max_pool
from tests.support.numerics import assert_trees_close, compute_value_and_vjp


def assert_matches_flax(x, size, stride, padding, atol):
    actual = compute_value_and_vjp(lambda x: to_nhwc(max_pool(to_hwnc(x), size, stride, padding)), x)
    expected = compute_value_and_vjp(lambda x: nn.max_pool(x, (size,) * 2, (stride,) * 2, [(padding,) * 2] * 2), x)
    assert {array.dtype.name for array in actual} == {"float32"}
    assert_trees_close(actual, expected, atol=atol)


@settings(max_examples=4, derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate])
@given(size=st.integers(1, 4), height=st.integers(4, 11), width=st.integers(4, 11), levels=st.sampled_from([2, 999]))
@example(size=2, height=7, width=5, levels=1)
@example(size=3, height=8, width=9, levels=3)
def test_max_pool_matches_flax_with_ties(size, height, width, levels):
    x = np.random.default_rng(0).integers(-levels, 0, (3, height, width, 2)).astype("f4")
    assert_matches_flax(x, size, size, 0, atol=0)


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, 1), (3, 1, 0), (2, 3, 1)])
def test_max_pool_matches_flax_with_stride_and_padding(size, stride, padding):
    x = np.random.default_rng(0).integers(-4, 0, (3, 8, 7, 2)).astype("f4")  # negative, so zero padding would show
    assert_matches_flax(x, size, stride, padding, atol=1e-6)
