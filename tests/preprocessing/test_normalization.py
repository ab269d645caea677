import numpy as np
import pytest

from jaxdigits.preprocessing import normalization
from jaxdigits.preprocessing.normalization import fit_affine

INDICES = np.arange(0, 60, 2)


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(normalization, "_CHUNK_ELEMENTS", 100)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_standardization_of_images_uses_scalar_statistics_of_given_indices(dtype):
    images = np.random.default_rng(0).integers(0, 256, (60, 3, 4, 2)).astype(dtype)
    expected = images[INDICES].mean(dtype="f8"), images[INDICES].std(dtype="f8")
    np.testing.assert_allclose(fit_affine("standardise", images, INDICES), expected, rtol=1e-6)


def test_standardization_of_table_handles_offset_and_constant_columns():
    table = (np.random.default_rng(0).normal(size=(60, 4)) * [1e-6, 1, 0, 0] + [0, 1e7, 0.1, 0]).astype("f4")
    shift, scale = fit_affine("standardise", table, INDICES)
    np.testing.assert_allclose(shift, table[INDICES].mean(0, dtype="f8"), rtol=1e-6)
    np.testing.assert_allclose(scale, [*table[INDICES, :2].std(0, dtype="f8"), 1, 1], rtol=1e-6)


@pytest.mark.parametrize(("values", "scale"), [(np.uint8([3, 16]), 255), (np.float32([-4, 2]), 4), (np.zeros(2), 1)])
def test_unit_scaling_divides_by_255_or_largest_magnitude(values, scale):
    assert fit_affine("unit", values.reshape(2, 1, 1, 1), np.arange(2)) == (0, scale)
