import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdigits.data import split_indices
from jaxdigits.errors import UserError


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    class_sizes=st.lists(st.integers(1, 60), min_size=1, max_size=8),
    fractions=st.lists(st.sampled_from([0, 0.01, 0.1, 0.2, 0.45]), max_size=2),
    seed=st.integers(0, 99),
)
def test_split_indices_returns_stratified_partition(class_sizes, fractions, seed):
    y = np.repeat(np.arange(len(class_sizes)), class_sizes)
    remainder, *subsets = split_indices(y, len(y), fractions, seed)
    assert sorted(np.concatenate([remainder, *subsets])) == list(range(len(y)))
    assert all((np.diff(rows) > 0).all() for rows in (remainder, *subsets))
    assert set(y[remainder]) == set(y)
    sizes = [max(1, round(share * len(y))) if share else 0 for share in fractions]
    if sum(sizes) <= len(y) - len(class_sizes):
        assert list(map(len, subsets)) == sizes
    if min(class_sizes) >= 30:
        for rows in subsets:
            counts = np.bincount(y[rows], minlength=len(class_sizes))
            assert (np.abs(counts - np.array(class_sizes) * len(rows) / len(y)) < 1).all()


def test_split_indices_is_seeded_and_stratifies_sorted_labels():
    y = np.repeat(list("abcde"), 10)
    held_out = split_indices(y, 50, [0.2], seed=1)[1]
    assert "".join(y[held_out]) == "aabbccddee"
    assert (
        held_out.tolist()
        == split_indices(y, 50, [0.2], seed=1)[1].tolist()
        != split_indices(y, 50, [0.2], seed=2)[1].tolist()
    )


def test_split_indices_samples_uniformly_without_labels():
    subsets = split_indices(None, 5000, [0.2, 0.2], seed=0)
    assert list(map(len, subsets)) == [3000, 1000, 1000]
    assert all(abs(rows.mean() - 2500) < 200 for rows in subsets)


@pytest.mark.parametrize("fractions", [[0.5, 0.5], [-0.1], [np.nan]])
def test_split_indices_rejects_invalid_fractions(fractions):
    with pytest.raises(UserError, match="less than 1"):
        split_indices(None, 10, fractions, seed=0)
