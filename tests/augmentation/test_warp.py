import jax
import numpy as np
import pytest
from scipy import ndimage

from jaxdigits.augmentation import warp


@pytest.mark.parametrize("sampler", ["gather", "matmul"])
@pytest.mark.parametrize(("shape", "dtype"), [((9, 14, 3), "u1"), ((7, 5, 1), "f4"), ((1, 6, 2), "u1")])
def test_affine_warp_matches_scipy(monkeypatch, sampler, shape, dtype):
    if sampler == "matmul":  # the TPU's sampler
        monkeypatch.setattr(warp, "sample_by_gather", lambda *arguments, **_: warp.sample_by_matmul(*arguments))
    rng = np.random.default_rng(0)
    images = rng.uniform(0, 255, (6, *shape)).astype(dtype)
    matrices = (np.eye(2, 3) + rng.normal(size=(6, 2, 3)) * [0.5, 0.5, 3]).astype("f4")
    matrices[0], matrices[1] = np.eye(2, 3), [[1, 0, 99], [0, 1, 99]]

    actual = np.asarray(jax.jit(lambda *arguments: warp.warp_images(*arguments))(images, matrices))

    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual[0], images[0])
    for planes, matrix, warped in zip(images.astype("f8").transpose(0, 3, 1, 2), matrices, actual, strict=True):
        expected = [ndimage.affine_transform(plane, matrix, order=1, mode="nearest") for plane in planes]
        np.testing.assert_allclose(warped, np.stack(expected, -1), atol=1e-3)


def test_elastic_warp_matches_scipy():
    rng = np.random.default_rng(0)
    images, displacements = rng.uniform(0, 255, (3, 9, 12, 1)), rng.normal(0, 2, (3, 2, 9, 12))
    actual = np.asarray(jax.jit(warp.warp_images)(images, np.tile(np.eye(2, 3), (3, 1, 1)), displacements))
    for image, displacement, warped in zip(images[..., 0], displacements, actual[..., 0], strict=True):
        expected = ndimage.map_coordinates(image, np.indices(image.shape) + displacement, order=1, mode="nearest")
        np.testing.assert_allclose(warped, expected, atol=1e-3)
