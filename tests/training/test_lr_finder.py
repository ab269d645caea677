import numpy as np
import optax
import pytest

import jaxdigits as jd
from jaxdigits.training.lr_finder import RateSearch

FEATURES = np.random.default_rng(0).normal(size=(2000, 4)).astype("f4")
TARGETS = FEATURES.sum(1) + np.sin(1000 * FEATURES[:, 0]) / 10
LINEAR = jd.Recipe(task="regression", scaling="none", optimizer=jd.Optimizer("sgd"), batch_size=256)


@pytest.mark.parametrize("scale", [1, 10])
def test_find_rate_suggests_value_below_theoretical_stability_limit(scale):
    search = jd.find_rate(LINEAR, jd.Dataset(scale * FEATURES, TARGETS))
    limit = 1 / scale**2  # 2 divided by the largest eigenvalue of the squared error's Hessian
    assert limit / 100 < search.suggestion < limit / 2
    assert search.rates[-1] < 10 * limit


def test_rate_search_plots_its_losses():
    search = RateSearch(np.geomspace(1e-3, 1, 4), np.array([3.0, 2.0, 1.0, 5.0]))
    np.testing.assert_array_equal(search.plot().axes[0].lines[0].get_ydata(), search.losses)


def test_find_rate_rejects_custom_optimizer():
    with pytest.raises(jd.UserError, match="cannot set the learning rate of a custom Optax transformation"):
        jd.find_rate(LINEAR, jd.Dataset(FEATURES, TARGETS), optimizer=optax.lion(1e-3))
