import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.backends.cpu.layers import apply_layer
from jaxdigits.backends.cpu.layout import to_hwnc, to_nhwc
from jaxdigits.models.sequential import SequentialModel
from tests.support.numerics import assert_trees_close, compute_value_and_vjp
from tests.support.training import fit

X = np.random.default_rng(0).normal(size=(3, 10, 7, 8)).astype("f4")


def apply_on_cpu(layer, x, params):
    return to_nhwc(apply_layer(layer, to_hwnc(x), params, jd.Context()))


@pytest.mark.parametrize(
    ("filters", "size", "stride", "padding", "groups"),
    [(8, 3, 2, "same", 8), (16, 2, 3, "valid", 8), (8, 1, 2, 2, 8), (12, 3, 1, 1, 4)],
)
def test_grouped_conv_matches_flax(filters, size, stride, padding, groups):
    params = {"kernel": np.random.default_rng(1).normal(size=(size, size, 8 // groups, filters)).astype("f4")}
    layer = jd.Conv(filters, size, stride, padding, "none", False, groups=groups)
    flax_padding = padding if isinstance(padding, int) else padding.upper()
    reference = nn.Conv(filters, (size, size), stride, flax_padding, feature_group_count=groups, use_bias=False)
    actual = compute_value_and_vjp(lambda x, params: apply_on_cpu(layer, x, params), X, params)
    expected = compute_value_and_vjp(lambda x, params: reference.apply({"params": params}, x), X, params)
    assert_trees_close(actual, expected, scaled_atol=2e-5)


@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1)])
def test_avg_pool_matches_flax(size, stride, padding):
    actual = compute_value_and_vjp(lambda x: apply_on_cpu(jd.AvgPool(size, stride, padding), x, {}), X)
    expected = compute_value_and_vjp(lambda x: nn.avg_pool(x, (size,) * 2, (stride,) * 2, [(padding,) * 2] * 2), X)
    assert_trees_close(actual, expected, atol=1e-6)


@pytest.mark.parametrize(("size", "groups", "expected"), [(9, 8, False), (3, 2, False), (9, 2, True)])
def test_uses_xla_convolution_matches_gradient_program(size, groups, expected):
    model = SequentialModel(jd.Network((jd.Conv(8, size, 1, "same", groups=groups),), lowering="tuned"), X.shape[1:])
    variables = jax.eval_shape(model.init, jax.random.key(0))
    program = str(jax.make_jaxpr(jax.grad(lambda variables: model.apply(variables, X).sum()))(variables))
    assert model.uses_xla_convolution == ("conv_general_dilated" in program) == expected


def test_separable_network_trains_identically_on_one_and_two_devices():
    layers = jd.Conv(8, 2, activation="gelu", groups=8), jd.AvgPool(), jd.LayerNorm(), jd.Conv(4, 1, groups=2)
    recipe = jd.Recipe(model=layers, batch_size=4, epochs=2, validation=0, optimizer=jd.Optimizer("sgd", 0.1))
    data = jd.Dataset(np.random.default_rng(0).normal(size=(8, 5, 5, 8)).astype("f4"), np.arange(8) % 2)
    expected, actual = (fit(recipe, data, devices=count, platform="cpu") for count in (1, 2))
    assert actual.environment["devices"] == 2
    assert_trees_close(actual.weights, expected.weights, atol=1e-5)
