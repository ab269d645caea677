import jax
import numpy as np
import pytest
from scipy import stats

from jaxdigits import Augment
from jaxdigits.augmentation.config import sample_affine_matrices, sample_displacements

HEIGHT, WIDTH = 21, 40
SEEDS = np.arange(2000, dtype="u4")


def sample_affine_parameters(augment):
    """Recover each transformation's parameter from the sampled matrices."""
    matrices = np.asarray(jax.jit(lambda seeds: sample_affine_matrices(augment, seeds, HEIGHT, WIDTH))(SEEDS), "f8")
    (yy, yx, _), (xy, xx, _) = matrices.transpose(1, 2, 0)
    center = np.array([HEIGHT - 1, WIDTH - 1]) / 2
    shift_y, shift_x = ((matrices @ [*center, 1] - center) / [HEIGHT, WIDTH]).T
    rotation = np.degrees(np.arctan2(-yx, xx))
    return {
        "rotation": rotation,
        "shear": np.degrees(np.arctan2(xy, yy)) - rotation,
        "zoom_y": np.hypot(yy, xy) - 1,
        "zoom_x": np.hypot(yx, xx) - 1,
        "shift_y": shift_y,
        "shift_x": shift_x,
    }


def test_affine_parameters_are_uniform_and_independent():
    parameters = sample_affine_parameters(Augment(rotation_degrees=30, shear_degrees=10, zoom=0.2, shift=0.1))
    for (name, values), limit in zip(parameters.items(), [30, 10, 0.2, 0.2, 0.1, 0.1], strict=True):
        assert 0.99 < abs(values).max() / limit < 1.0001, name
        assert stats.kstest(values, "uniform", (-limit, 2 * limit)).pvalue > 1e-4, name
    assert abs(np.corrcoef(list(parameters.values())) - np.eye(6)).max() < 0.1


def test_rotation_is_rigid_about_center():
    parameters = sample_affine_parameters(Augment(rotation_degrees=40))
    assert parameters.pop("rotation").max() > 39
    np.testing.assert_allclose(list(parameters.values()), 0, atol=1e-4)


@pytest.mark.parametrize(("setting", "axis"), [("flip_horizontal", 2), ("flip_vertical", 1)])
def test_flip_mirrors_half_of_images_exactly(setting, axis):
    images = np.random.default_rng(0).integers(0, 256, (400, 4, 5, 3), dtype="u1")
    actual = np.asarray(jax.jit(Augment(**{setting: True}).__call__)(images, SEEDS[:400]))
    is_unchanged, is_flipped = ((actual == each).all(axis=(1, 2, 3)) for each in (images, np.flip(images, axis)))
    assert (is_unchanged ^ is_flipped).all()
    assert 0.4 < is_flipped.mean() < 0.6


def test_default_augment_returns_its_input():
    images = np.zeros((2, 3, 3, 1), "u1")
    assert Augment()(images, SEEDS[:2]) is images


def test_displacements_are_smooth_unbiased_and_bounded():
    displacements = np.asarray(jax.jit(lambda seeds: sample_displacements(0.1, seeds, HEIGHT, WIDTH))(SEEDS))
    for axis, size in enumerate((HEIGHT, WIDTH)):
        assert 0.99 < abs(displacements[:, axis]).max() / (0.1 * size) < 1.0001
        assert abs(displacements[:, axis].mean(0)).max() < 0.006 * size
        assert abs(np.diff(displacements[:, axis], axis=axis + 1)).max() < 1.4  # independent pixels would reach 4 or 8
    assert abs(np.corrcoef(displacements[:, 0, 0, 0], displacements[:, 1, 0, 0])[0, 1]) < 0.1


def test_cutout_fills_one_random_box_with_mean_color():
    images = np.random.default_rng(0).integers(0, 256, (500, 20, 40, 3), dtype="u1")
    actual = np.asarray(jax.jit(Augment(cutout=0.25).__call__)(images, SEEDS[:500]))
    mask = (actual != images).any(-1)
    rows, columns = mask.any(2), mask.any(1)
    np.testing.assert_array_equal(mask, rows[:, :, None] & columns[:, None])
    assert (rows.sum(1).max(), columns.sum(1).max(), mask.any(0).all()) == (5, 10, True)
    means = np.broadcast_to(images.mean((1, 2), keepdims=True), images.shape)
    np.testing.assert_allclose(actual[mask], means[mask], rtol=1e-5)


def test_augment_lowers_without_gather_on_tpu():
    augment = Augment(rotation_degrees=10, elastic=0.1, cutout=0.3, pen=0.5, european=0.5)
    traced = jax.jit(augment.__call__).trace(np.zeros((4, 28, 28, 1), "u1"), SEEDS[:4], np.zeros(4, "i4"))
    assert "gather" not in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_resized_crop_stays_inside_image_with_uniform_area():
    matrices = np.asarray(sample_affine_matrices(Augment(min_crop_area=0.3), SEEDS, HEIGHT, WIDTH))
    first, last = matrices @ [-0.5, -0.5, 1], matrices @ [HEIGHT - 0.5, WIDTH - 0.5, 1]
    assert (first > -0.501).all() and (last < [HEIGHT - 0.499, WIDTH - 0.499]).all()
    heights, widths = ((last - first) / [HEIGHT, WIDTH]).T
    assert stats.kstest(heights * widths, "uniform", (0.3, 0.7)).pvalue > 1e-4
    np.testing.assert_allclose([(heights / widths).min(), (heights / widths).max()], [3 / 4, 4 / 3], rtol=0.01)
