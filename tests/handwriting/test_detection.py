import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from jaxdigits.handwriting.detection import detect_glyph
from jaxdigits.handwriting.normalization import render_glyph
from jaxdigits.preprocessing.input_spec import StrokeStatistics
from tests.support.synthetic_pages import PAGE_STYLES, PageStyle, make_page

STROKES = {
    "1": [[(52, 10), (48, 90)]],
    "5": [[(35, 14), (30, 48), (55, 42), (70, 62), (58, 88), (28, 84)], [(46, 12), (80, 8)]],
    "7": [[(20, 12), (78, 12), (42, 90)], [(38, 55), (80, 52)]],
}


def draw_digit(name, width=9):
    image = Image.new("L", (100, 100))
    for stroke in STROKES[name]:
        ImageDraw.Draw(image).line(stroke, 255, width, "curve")
    return image


def normalize_page(page):
    return render_glyph(detect_glyph(page).ink, StrokeStatistics(), 28, 28)


def normalize_like_mnist(name):
    """Apply MNIST's normalization: fit a 20x20 box, and center the mass in a 28x28 image."""
    image = draw_digit(name)
    small = np.asarray(ImageOps.contain(image.crop(image.getbbox()), (20, 20))) / 255
    field = np.pad(small, [(0, 28 - side) for side in small.shape])
    return ndimage.shift(field, 14 - np.array(ndimage.center_of_mass(field)), order=1)


def compute_similarity(image, name):
    return np.corrcoef([ndimage.gaussian_filter(x, 1).ravel() for x in (image, normalize_like_mnist(name))])[0, 1]


# A stroke on an equally dark line is removed with the line, and this pencil is no darker than the grid.
@pytest.mark.parametrize("style", [style for style in PAGE_STYLES if style != "squared, pencil"])
def test_normalized_glyph_matches_mnist_on_any_paper(style):
    rng = np.random.default_rng(0)
    for name in "5" if PAGE_STYLES[style].margin > 1 else STROKES:
        assert (
            compute_similarity(normalize_page(make_page(np.asarray(draw_digit(name)), PAGE_STYLES[style], rng)), name)
            > 0.75
        ), name


@pytest.mark.parametrize("style", PAGE_STYLES)
def test_detect_glyph_returns_none_for_blank_paper(style):
    assert detect_glyph(make_page(None, PAGE_STYLES[style], np.random.default_rng(1))) is None


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 400), (700, 2), (28, 28), (300, 200)])
@pytest.mark.parametrize("intensity", [0, 128, 255])
def test_detect_glyph_returns_none_for_uniform_image(size, intensity):
    assert detect_glyph(Image.new("L", size, intensity)) is None


@pytest.mark.parametrize("name", STROKES)
@pytest.mark.parametrize("light", [False, True])
def test_line_removal_keeps_strokes_that_span_image(name, light):
    image = draw_digit(name)
    left, top, right, bottom = image.getbbox()
    square = image.crop(((left + right - bottom + top) // 2, top, (left + right + bottom - top) // 2, bottom))
    assert compute_similarity(normalize_page(square if light else ImageOps.invert(square)), name) > 0.9


def test_crop_to_sheet_ignores_interior_of_large_zero():
    page = Image.new("L", (400, 400), 240)
    ImageDraw.Draw(page).ellipse((70, 30, 330, 370), outline=20, width=30)
    assert detect_glyph(page).ink.shape == pytest.approx((340, 260), abs=4)


def test_detect_glyph_flags_multiple_characters():
    page = Image.new("L", (260, 140))
    page.paste(draw_digit("5"), (20, 20))
    assert detect_glyph(page).is_unique
    page.paste(draw_digit("7"), (140, 20))
    assert not detect_glyph(page).is_unique


def test_render_glyph_matches_training_extent_and_intensities():
    glyph = detect_glyph(make_page(np.asarray(draw_digit("7")), PageStyle(), np.random.default_rng(0)))
    image = render_glyph(glyph.ink, StrokeStatistics(background=0.9, ink=0.2, extent=0.5), 48, 64)
    assert (image.min(), image.max()) == pytest.approx((0.2, 0.9))
    assert np.count_nonzero((image < 0.8).any(axis=1)) == 24
    assert ndimage.center_of_mass(0.9 - image) == pytest.approx((24, 32), abs=0.51)
