import numpy as np
import pytest
from scipy import ndimage

import jaxdigits as jd
from jaxdigits.handwriting.stroke_statistics import estimate_stroke_width, is_paper_image, measure_strokes

DIGITS = np.asarray(jd.load_data("mnist-sample").splits["test"].x[:300])
RNG = np.random.default_rng(0)
GARMENTS = np.pad(RNG.integers(150, 220, (50, 28, 20, 1), dtype="u1"), ((0, 0), (0, 0), (4, 4), (0, 0)))
PHOTOS = ndimage.gaussian_filter(RNG.normal(128, 300, (50, 28, 28, 3)), (0, 2, 2, 0)).clip(0, 255)


def test_measure_strokes_matches_mnist_specification():
    statistics = measure_strokes(DIGITS, 0, 255)
    assert statistics.light_on_black
    assert (statistics.ink, statistics.extent) == pytest.approx((1, 20 / 28), abs=0.01)


def test_measure_strokes_detects_dark_on_light():
    statistics = measure_strokes(0.9 - DIGITS / 510, 0, 1)
    assert statistics.strokes and not statistics.light_on_black
    assert (statistics.background, statistics.ink) == pytest.approx((0.9, 0.4), abs=0.01)


@pytest.mark.parametrize("x", [GARMENTS, PHOTOS, 0 * DIGITS, DIGITS[:, ::7, ::7]])
def test_measure_strokes_detects_non_stroke_images(x):
    assert not measure_strokes(x, 0, 255).strokes


def test_estimate_stroke_width_matches_drawn_ring():
    radius = np.hypot(*(np.indices((80, 80)) - 40))
    assert estimate_stroke_width(np.clip(3.5 - abs(radius - 25), 0, 1)) == pytest.approx(6, rel=0.03)


def test_is_paper_image_distinguishes_paper_from_light_strokes():
    for x in (255 - DIGITS, 90 - DIGITS // 4, 255 + 0 * DIGITS):
        assert is_paper_image(x, 0, 255).all()
    for x in (DIGITS, 70 + DIGITS // 2, GARMENTS, RNG.integers(0, 256, DIGITS.shape)):
        assert not is_paper_image(x, 0, 255).any()
