import flax.linen as nn
import numpy as np
import pytest

from jaxdigits import Context, Conv, Recipe, UserError
from tests.support.numerics import assert_trees_close, compute_value_and_vjp


@pytest.mark.parametrize(
    ("size", "stride", "padding", "groups"),
    [(1, 1, "valid", 1), (4, 1, "same", 1), (3, 2, "same", 2), (7, 3, "valid", 1), (3, 2, 2, 1), (3, 1, 1, 4)],
)
def test_conv_matches_flax(size, stride, padding, groups):
    rng = np.random.default_rng(0)
    x, kernel, bias = (
        rng.normal(size=shape).astype("f4") for shape in [(3, 10, 7, 4), (size, size, 4 // groups, 8), 8]
    )
    layer, params = Conv(8, size, stride, padding, "none", groups=groups), {"kernel": kernel, "bias": bias}
    flax_padding = padding if isinstance(padding, int) else padding.upper()
    reference = nn.Conv(8, (size, size), stride, flax_padding, feature_group_count=groups)
    actual = compute_value_and_vjp(lambda x, params: layer(x, params, Context()), x, params)
    expected = compute_value_and_vjp(lambda x, params: reference.apply({"params": params}, x), x, params)
    assert_trees_close(actual, expected, scaled_atol=2e-6)
    assert layer.compute_output_shape(x.shape[1:]) == expected[0].shape[1:]


@pytest.mark.parametrize(("filters", "channel_count"), [(4, 3), (3, 4)])
def test_conv_rejects_groups_that_do_not_divide_channels(filters, channel_count):
    with pytest.raises(UserError, match=f"groups=2, filters={filters} and {channel_count} input channels"):
        Conv(filters, groups=2).compute_output_shape((5, 5, channel_count))


def test_conv_stores_groups_only_if_grouped():
    recipe = Recipe(model=(Conv(4), Conv(4, groups=2)))
    records = recipe.to_dict()["model"]
    assert [record.get("groups") for record in records] == [None, 2]
    assert Recipe().replace(model=records) == recipe
