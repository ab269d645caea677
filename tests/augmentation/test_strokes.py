import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxdigits as jd
from jaxdigits.augmentation import strokes

SEEDS = np.arange(200, dtype="u4")
DIGITS = np.arange(200) % 10
STEMS = np.zeros((200, 28, 28, 1), "u1")
STEMS[:, 4:24, 13:16] = 255

add_european_strokes = jax.jit(strokes.add_european_strokes)


def test_stroke_width_jitter_moves_edges_within_limit():
    images = np.asarray(jax.jit(strokes.jitter_stroke_width)(STEMS, SEEDS, 0.5))
    widths = images[:, 14].sum((1, 2)) / 255
    assert (widths.min(), widths.max()) == pytest.approx((2, 4), abs=0.25)
    np.testing.assert_allclose(images.max((1, 2, 3)), 255)


def test_european_strokes_apply_to_1_7_and_9_with_probability():
    is_changed = (np.asarray(add_european_strokes(STEMS, SEEDS, DIGITS, 0.5)) != STEMS).any((1, 2, 3))
    is_eligible = np.isin(DIGITS, [1, 7, 9])
    assert not is_changed[~is_eligible].any()
    assert 0.3 < is_changed[is_eligible].mean() < 0.7


def test_european_strokes_do_not_depend_on_rest_of_batch():
    expected = np.asarray(add_european_strokes(STEMS, SEEDS, DIGITS, 0.5))[50:]
    np.testing.assert_array_equal(add_european_strokes(STEMS[50:], SEEDS[50:], DIGITS[50:], 0.5), expected)


@pytest.mark.parametrize(
    ("digit", "rows", "directions"), [(1, (0, 10), [-1]), (7, (10, 20), [-1, 1]), (9, (18, 28), [-1])]
)
def test_european_stroke_connects_to_stem_in_expected_rows(digit, rows, directions):
    extents = []
    for image in np.asarray(add_european_strokes(STEMS, SEEDS, np.full(200, digit), 1.0))[..., 0]:
        assert ndimage.label(image > 100, np.ones((3, 3)))[1] == 1
        assert ndimage.center_of_mass(image) == pytest.approx((13.5, 14), abs=0.6)
        stem_column = ndimage.uniform_filter1d(image.sum(0), 3).argmax()
        offsets = np.flatnonzero((image[slice(*rows)] > 100).any(0)) - stem_column
        extents.append(min((direction * offsets).max() for direction in directions))
    assert np.median(extents) >= 4


@pytest.fixture(scope="module")
def mnist():
    return jd.load_data("mnist-sample").splits["test"]


@pytest.mark.parametrize(
    "transform",
    [lambda x, y: (x, (y + 1) % 10), lambda x, y: (255 - x, y), lambda x, y: (x, y % 5)],
    ids=["permuted-labels", "inverted", "five-classes"],
)
def test_european_strokes_reject_data_unlike_mnist(mnist, transform):
    with pytest.raises(jd.UserError, match=r"augment\.european=0"):
        jd.Learner("mnist-robust", jd.Dataset(*transform(mnist.x, mnist.y)))


def test_european_strokes_accept_float_mnist(mnist):
    assert jd.Learner("mnist-robust", jd.Dataset(mnist.x / 255, mnist.y)).classes == tuple(range(10))
