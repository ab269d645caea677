import jax
import numpy as np
import pytest

from jaxdigits import Dropout, Network


@pytest.fixture(scope="module", params=["tuned", "native"])
def outputs(request):
    """The (examples, pixels, channels) result of two dropout layers on ones."""
    module, x = Network((Dropout(0.25), Dropout(0.5)), lowering=request.param), np.ones((24, 6, 4, 24), "f4")
    y = jax.jit(lambda seeds: module.apply({}, x, train=True, seeds=seeds))(np.arange(24, dtype="u4"))
    return np.asarray(y).reshape(24, 24, 24)


def test_dropout_rescales_kept_values(outputs):
    np.testing.assert_allclose(np.unique(outputs), [0, 1 / (0.75 * 0.5)], rtol=1e-6)


def test_dropout_layers_multiply_keep_probabilities(outputs):
    assert (outputs > 0).mean() == pytest.approx(0.75 * 0.5, abs=0.02)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["examples", "pixels", "channels"])
def test_dropout_mask_is_uncorrelated_along_axis(outputs, axis):
    assert abs(np.corrcoef(np.moveaxis(outputs, axis, 0).reshape(24, -1)) - np.eye(24)).max() < 0.2
