import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageEnhance
from scipy import stats

import jaxdigits as jd
from jaxdigits import prng
from jaxdigits.augmentation.pixels import jitter_colors
from tests.support.training import fit

RNG = np.random.default_rng(0)
IMAGE = RNG.integers(80, 160, (6, 7, 3), dtype="u1")
SEEDS = np.arange(1000, dtype="u4")
DATA = jd.Dataset(RNG.integers(0, 256, (40, 6, 7, 3), dtype="u1"), np.arange(40) % 2)


def augment_copies(**settings):
    return np.asarray(jax.jit(jd.Augment(**settings).__call__)(np.stack([IMAGE] * len(SEEDS)), SEEDS))


def test_padded_crop_is_uniform_over_windows_of_reflected_image():
    windows = sliding_window_view(np.pad(IMAGE, [(2, 2), (2, 2), (0, 0)], "reflect"), IMAGE.shape).reshape(25, -1)
    matches = (augment_copies(crop_padding=2).reshape(len(SEEDS), 1, -1) == windows).all(-1)
    assert (matches.sum(1) == 1).all()
    assert stats.chisquare(matches.sum(0)).pvalue > 1e-4


def test_color_jitter_matches_pillow():
    actual = jitter_colors(np.stack([IMAGE] * 8), SEEDS[:8], 0.3)
    all_factors = 1 + 0.3 * np.asarray(prng.sample_symmetric(SEEDS[:8], (3, 1))).T
    for image, (brightness, contrast, saturation) in zip(actual, all_factors, strict=True):
        expected = ImageEnhance.Color(Image.fromarray(IMAGE)).enhance(saturation)
        expected = ImageEnhance.Brightness(ImageEnhance.Contrast(expected).enhance(contrast)).enhance(brightness)
        np.testing.assert_allclose(image, np.asarray(expected), atol=4)  # Pillow truncates after each operation
    assert np.ptp(all_factors, axis=0).min() > 0.3


def test_custom_function_gets_float_image_and_distinct_key():
    def add_offset(key, image):
        assert (image.shape, image.dtype) == (IMAGE.shape, np.float32)
        return image + jax.random.uniform(key)

    offsets = (augment_copies(custom=add_offset) - IMAGE).reshape(len(SEEDS), -1)
    assert np.ptp(offsets, axis=1).max() < 1e-4
    assert stats.kstest(offsets[:, 0], "uniform").pvalue > 1e-4


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        ({"crop_padding": 6}, "less than the image size"),
        ({"custom": lambda key, image: image[1:]}, r"shape \(6, 7, 3\), got \(5, 7, 3\)"),
        ({"custom": lambda key, image: None}, "got NoneType"),
        ({"custom": "blur"}, "augment.custom='blur'"),
    ],
)
def test_fit_rejects_invalid_augmentation(augment, message):
    with pytest.raises(jd.UserError, match=message):
        fit(jd.Recipe(), DATA, augment=augment)


def test_custom_function_is_retraced_verified_on_resume_and_not_needed_to_load(tmp_path):
    def add_noise(key, image):
        return image + deviation * jax.random.normal(key, image.shape)

    recipe, deviation = jd.Recipe(augment=jd.Augment(custom=add_noise, color_jitter=0.5), epochs=2), 10
    expected = fit(recipe, DATA)
    fit(recipe, DATA, epochs=1, out=tmp_path / "run")
    deviation = 20
    assert fit(recipe, DATA).weights_sha256 != expected.weights_sha256
    with pytest.raises(jd.UserError, match="another augment"):
        fit(recipe, DATA, out=tmp_path / "run", resume=True)
    deviation = 10
    assert fit(recipe, DATA, out=tmp_path / "run", resume=True).weights_sha256 == expected.weights_sha256
    loaded = jd.load(tmp_path / "run")
    assert loaded.recipe.to_dict() == recipe.to_dict()
    np.testing.assert_array_equal(*(jd.predict(run, IMAGE[None], tta=2).probabilities for run in (loaded, expected)))
    assert "Augmentation" in jd.figures(loaded, DATA)
    with pytest.raises(jd.UserError, match=r"replace\(\{'augment.custom'"):
        jd.refit(loaded, DATA, devices=1, progress=False)
