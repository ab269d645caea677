import numpy as np
import pytest

from jaxdigits import plots
from jaxdigits.errors import UserError
from tests.support.evaluations import build_evaluation

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

RAMP = np.linspace(0, 1, 6).reshape(1, 3, 2)


def make_constant_images(*intensities):
    return np.array(intensities, np.uint8).reshape(-1, 1, 1, 1) * np.ones((4, 4, 1), np.uint8)


def get_intensities(figure):
    return [round(255 * float(image.get_array().mean())) for image in figure.axes[0].images]


def get_captions(figure):
    return [text.get_text() for text in figure.axes[0].texts]


@pytest.mark.parametrize("channels", [None, 1, 3, 5])
@pytest.mark.parametrize("images", [RAMP, 4 * RAMP - 2, (255 * RAMP).round().astype(np.uint8), 1000 + RAMP])
def test_samples_normalizes_any_range_and_channel_count(images, channels):
    images = images if channels is None else np.repeat(images[..., None], channels, axis=-1)
    [tile] = plots.samples(images).axes[0].images
    np.testing.assert_allclose(np.atleast_3d(tile.get_array())[..., 0], RAMP[0], atol=1e-3)
    assert tile.get_array().ndim == (3 if channels == 3 else 2)


def test_samples_places_each_label_below_its_image():
    [axes] = plots.samples(make_constant_images(*range(100)), np.arange(100)).axes
    assert [text.get_text() for text in axes.texts] == [str(label) for label in range(32)]
    for image, text in zip(axes.images, axes.texts, strict=True):
        (left, right, bottom, _), (x, y) = image.get_extent(), text.get_position()
        assert left < x < right
        assert 0 < y - bottom < 0.1


def test_augmented_places_original_before_its_variants():
    variants = make_constant_images(10, 20, 240, 255).reshape(2, 2, 4, 4, 1) / 255
    variants[0, 0] = 0
    assert get_intensities(plots.augmented(make_constant_images(15, 255), variants)) == [15, 0, 20, 255, 240, 255]


def test_mistakes_sorts_images_by_confidence():
    evaluation = build_evaluation([[0.6, 0.4], [0.9, 0.1], [0.2, 0.8]], [1, 0, 0], ("cat", "dog"))
    figure = plots.mistakes(make_constant_images(100, 200, 255), evaluation)
    assert get_intensities(figure) == [255, 100]
    assert get_captions(figure) == ["is cat\nsaid dog\n80.0% sure", "is dog\nsaid cat\n60.0% sure"]


def test_mistakes_handles_regression_and_no_errors():
    assert get_captions(plots.mistakes(make_constant_images(1), build_evaluation([2.5], [3], None))) == [
        "is 3\nsaid 2.5"
    ]
    assert (
        plots.mistakes(make_constant_images(1), build_evaluation([[1, 0]], [0], (0, 1))).get_label()
        == "No mistakes in 1 example"
    )


def test_activations_handles_constant_and_nan_channels():
    feature_map = np.zeros((3, 2, 20))
    feature_map[..., 1], feature_map[..., 2] = 7 * RAMP[0], np.nan
    figure = plots.activations({"conv": feature_map, "dense": np.array([1, -2, 3])})
    figure.draw_without_rendering()
    conv, dense = figure.axes
    assert "3x2x20, first 12 channels" in conv.get_title("left")
    np.testing.assert_allclose(conv.images[1].get_array(), RAMP[0], atol=1e-6)
    assert dense.patches[0].get_data().values.tolist() == [1, -2, 3]


@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        (plots.samples, [np.zeros((5, 784))], r"got shape \(5, 784\)"),
        (plots.samples, [make_constant_images()], "non-empty"),
        (plots.samples, [make_constant_images(1, 2), [0]], "got 1 and 2"),
        (plots.augmented, [make_constant_images(1), make_constant_images(1)], "variants must have shapes"),
        (
            plots.mistakes,
            [make_constant_images(1, 2), build_evaluation([[1, 0]], [1], (0, 1))],
            "1 evaluated examples, got 2",
        ),
        (plots.activations, [{"conv": make_constant_images(1)}], "no batch axis"),
    ],
)
def test_image_plots_reject_invalid_shapes(plot, arguments, message):
    with pytest.raises(UserError, match=message):
        plot(*arguments)
