import flax.linen as nn
import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from jaxdigits import Conv
from jaxdigits.backends.cpu import conv
from jaxdigits.backends.cpu.layout import to_hwnc, to_nhwc
from tests.support.numerics import assert_trees_close, compute_value_and_vjp

# Each shape is a compilation, so there are few examples and no shrinking.
SETTINGS = settings(
    max_examples=4, derandomize=True, deadline=None, database=None, phases=[Phase.explicit, Phase.generate]
)
PADDINGS = st.sampled_from(["valid", "same"])

# The maximum error, as a fraction of the largest value. Winograd's transforms cost about one decimal digit.
TOLERANCES = {"xla": 2e-6, "im2col": 2e-6, "pointwise": 2e-6, "winograd": 2e-5}


def assert_matches_flax(size, height, width, channels, padding, *, example_count=3, filters=5, stride=1):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(example_count, height, width, channels)).astype("f4")
    kernel = rng.normal(size=(size, size, channels, filters)).astype("f4")
    flax_padding = padding if isinstance(padding, int) else padding.upper()
    reference = nn.Conv(filters, (size, size), stride, flax_padding, use_bias=False, precision="highest")
    explicit_padding = Conv(filters, size, stride, padding).compute_padding((height, width))

    def convolve(x, kernel):
        return to_nhwc(conv.convolve_hwnc(to_hwnc(x), kernel, stride, explicit_padding))

    actual = compute_value_and_vjp(convolve, x, kernel)
    expected = compute_value_and_vjp(lambda x, kernel: reference.apply({"params": {"kernel": kernel}}, x), x, kernel)
    assert {array.dtype.name for array in actual} == {"float32"}
    assert_trees_close(actual, expected, scaled_atol=TOLERANCES[conv.select_algorithm(size, channels)])


@pytest.mark.parametrize(
    ("size", "height", "width", "padding"),
    [
        (1, 3, 4, "same"),
        (2, 7, 4, "same"),
        (3, 13, 10, "valid"),
        (4, 5, 9, "same"),
        (5, 12, 9, "valid"),
        (6, 6, 9, "valid"),
        (7, 3, 8, "same"),
    ],
)
def test_convolve_matches_flax_for_each_kernel_size(size, height, width, padding):
    assert_matches_flax(size, height, width, 16, padding)


@SETTINGS
@given(st.integers(2, 5), st.integers(5, 15), st.integers(5, 15), st.integers(8, 20), PADDINGS, st.integers(1, 5))
def test_winograd_matches_flax(size, height, width, channels, padding, example_count):
    assert_matches_flax(size, height, width, channels, padding, example_count=example_count)


@SETTINGS
@given(st.integers(1, 5), st.integers(5, 12), st.integers(5, 12), st.integers(1, 4), PADDINGS, st.integers(1, 9))
@example(4, 5, 8, 3, "same", 1)
@example(4, 5, 6, 7, "valid", 2)  # a patch this large uses XLA's convolution in the forward pass
def test_im2col_matches_flax(size, height, width, channels, padding, filters):
    assert_matches_flax(size, height, width, channels, padding, filters=filters)


@pytest.mark.parametrize(("height", "stride", "padding"), [(14, 1, "valid"), (13, 1, "same"), (15, 2, "same")])
def test_im2col_in_bands_matches_flax(monkeypatch, height, stride, padding):
    monkeypatch.setattr(conv, "_BAND_POSITIONS", 28)
    assert_matches_flax(3, height, 7, 3, padding, example_count=4 if stride == 2 else 2, stride=stride)


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(5, 2, "same"), (2, 3, "valid"), (9, 1, "same"), (3, 2, 1), (3, 2, "same"), (1, 2, 0), (7, 2, 3)],
)
def test_convolve_matches_flax_with_stride_or_large_kernel(size, stride, padding):
    assert_matches_flax(size, 10, 7, 8, padding, stride=stride)


@pytest.mark.parametrize(
    ("size", "channels", "expected"), [(3, 32, "winograd"), (5, 32, "winograd"), (3, 1, "im2col"), (9, 32, "xla")]
)
def test_select_algorithm_for_common_layers(size, channels, expected):
    assert conv.select_algorithm(size, channels) == expected
