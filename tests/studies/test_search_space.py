import numpy as np
from scipy import stats

import jaxdigits as jd
from jaxdigits.studies.search_space import encode_settings, generate_candidates

LEARNING_RATE = "optimizer.learning_rate"


def test_generate_candidates_samples_distributions_reproducibly():
    space = {LEARNING_RATE: stats.loguniform(1e-4, 1), "batch_size": np.array([8, 16])}
    candidates = generate_candidates(space, 200, seed=0)
    assert candidates == generate_candidates(space, 200, seed=0) != generate_candidates(space, 200, seed=1)
    assert stats.kstest([each[LEARNING_RATE] for each in candidates], space[LEARNING_RATE].cdf).pvalue > 0.01
    assert {(type(each["batch_size"]), each["batch_size"]) for each in candidates} == {(int, 8), (int, 16)}


def test_generate_candidates_keeps_released_order():
    """A stored sweep resumes only with the same candidates. The expected values are those of release 0.1.0."""
    grid = generate_candidates({"epochs": [1, 2], "batch_size": [8, 16]}, None, seed=0)
    assert [tuple(each.values()) for each in grid] == [(1, 8), (1, 16), (2, 8), (2, 16)]
    sample = generate_candidates({"epochs": range(1, 4), "batch_size": [8, 16]}, 3, seed=0)
    assert [tuple(each.values()) for each in sample] == [(3, 8), (3, 16), (2, 16)]


def test_encode_settings_converts_objects_to_json_data():
    settings = {"model.0": jd.Dense(3), "optimizer.betas": (0.5, 0.6), "epochs": 2}
    encoded = encode_settings(settings, jd.Recipe(model=(jd.Dense(1),)).replace(settings))
    assert list(encoded) == list(settings) and 3 in encoded["model.0"].values()
    assert (encoded["optimizer.betas"], encoded["epochs"]) == ([0.5, 0.6], 2)
