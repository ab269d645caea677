import flax.linen as nn
import numpy as np
import pytest

from jaxdigits import Context, LayerNorm
from tests.support.numerics import assert_trees_close, compute_value_and_vjp


@pytest.mark.parametrize(("name", "shape"), [("gelu", (3, 4, 2, 5)), ("silu", (3, 5))])
def test_layer_norm_and_activation_match_flax(name, shape):
    rng = np.random.default_rng(0)
    x, scale, bias = (rng.normal(1, 2, each).astype("f4") for each in (shape, 5, 5))
    layer, params, activate = LayerNorm(activation=name), {"scale": scale, "bias": bias}, getattr(nn, name)
    actual = compute_value_and_vjp(lambda x, params: layer(x, params, Context()), x, params)
    expected = compute_value_and_vjp(lambda x, params: activate(nn.LayerNorm().apply({"params": params}, x)), x, params)
    assert_trees_close(actual, expected, scaled_atol=1e-5)
