import jax
import numpy as np
import pytest
from scipy import stats

from jaxdigits import Conv, Dense, Network

FANS = {"Conv_0": (3 * 3 * 20, 3 * 3 * 60), "Dense_0": (60, 200), "Dense_1": (200, 200), "Dense_2": (200, 200)}


@pytest.fixture(scope="module", params=["keras", "pytorch"])
def initializer(request):
    return request.param


@pytest.fixture(scope="module")
def params_by_seed(initializer):
    init = jax.jit(Network((Conv(60), Dense(200), Dense(200), Dense(200)), initializer).init)
    return [jax.device_get(init(jax.random.key(seed), np.ones((1, 3, 3, 20)))["params"]) for seed in (0, 1)]


def test_initializer_matches_framework_distribution(initializer, params_by_seed):
    for name, (fan_in, fan_out) in FANS.items():
        bound = (6 / (fan_in + fan_out)) ** 0.5 if initializer == "keras" else fan_in**-0.5
        kernel, bias = params_by_seed[0][name]["kernel"], params_by_seed[0][name]["bias"]
        assert 0.999 < abs(kernel).max() / bound <= 1 + 1e-6
        assert stats.kstest(kernel.ravel(), "uniform", (-bound, 2 * bound)).pvalue > 1e-4
        assert not bias.any() if initializer == "keras" else 0.9 < abs(bias).max() / bound <= 1


def test_initializer_is_uncorrelated_across_layers_and_seeds(params_by_seed):
    kernels = [params[name]["kernel"].ravel() for params in params_by_seed for name in ("Dense_1", "Dense_2")]
    assert abs(np.corrcoef(kernels) - np.eye(4)).max() < 0.03
