import jax
import numpy as np
import pytest
from scipy import stats

from jaxdigits import prng

SIZE = 256
MIN_P_VALUE = 1e-4


@pytest.fixture(scope="module", params=["consecutive", "derived"])
def samples(request):
    """A row for each seed and a column for each index. Consecutive seeds are the hardest case."""
    seeds = np.arange(SIZE, dtype="u4")
    seeds = prng.fold_in(np.uint32(0), seeds) if request.param == "derived" else seeds
    return np.asarray(jax.jit(prng.uniform)(seeds[:, None], np.arange(SIZE)))


def test_uniform_is_uniform_on_unit_interval(samples):
    assert samples.dtype == np.float32
    assert 0 <= samples.min() <= samples.max() < 1
    assert stats.kstest(samples.ravel(), "uniform").pvalue > MIN_P_VALUE


@pytest.mark.parametrize("axis", [0, 1], ids=["seeds", "indices"])
def test_uniform_is_independent_between_neighbors(samples, axis):
    rows = np.moveaxis(samples, axis, 0)
    counts, _, _ = np.histogram2d(rows[::2].ravel(), rows[1::2].ravel(), bins=16, range=[(0, 1)] * 2)
    assert stats.chisquare(counts.ravel()).pvalue > MIN_P_VALUE
    assert abs(np.corrcoef(rows) - np.eye(SIZE)).max() < 5.5 / np.sqrt(SIZE)


def test_uniform_is_not_symmetric_in_seed_and_index(samples):
    assert (samples == samples.T).sum() == SIZE


def test_fold_in_has_no_collisions_between_indices():
    assert len(np.unique(prng.fold_in(np.uint32(7), np.arange(100_000)))) == 100_000


def test_key_to_seed_depends_on_each_word():
    keys = [jax.random.wrap_key_data(np.uint32(words)) for words in ([0, 0], [0, 1], [1, 0], [1, 1])]
    assert len({int(prng.key_to_seed(key)) for key in keys}) == 4
