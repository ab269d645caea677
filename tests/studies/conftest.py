"""One small data set and recipe for all these tests, so that they share their compilations."""

import jax
import numpy as np
import pytest

import jaxdigits as jd


@pytest.fixture(scope="session")
def dataset():
    """Three overlapping classes, with 103 training examples, a prime so that folds are unequal, and 60 for test."""
    y = np.arange(163) % 3
    x = (np.random.default_rng(0).normal(np.eye(3, 4)[y] * 2) * 5 + 20).astype(np.float32)
    return jd.Dataset(x[:103], y[:103], test=(x[103:], y[103:]))


@pytest.fixture(scope="session")
def recipe():
    return jd.Recipe(optimizer=jd.Optimizer("sgd", 0.2), batch_size=16, epochs=3, validation=0.25)


@pytest.fixture(scope="session")
def options():
    return {"devices": min(2, jax.device_count()), "progress": False}


@pytest.fixture(scope="session")
def seed_study(recipe, dataset, options, tmp_path_factory):
    return jd.repeat(recipe, dataset, 3, out=tmp_path_factory.mktemp("seeds"), **options)


@pytest.fixture(scope="session")
def fold_study(recipe, dataset, options, tmp_path_factory):
    return jd.cross_validate(recipe, dataset, 3, seeds=2, out=tmp_path_factory.mktemp("folds"), **options)
