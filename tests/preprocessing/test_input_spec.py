import numpy as np
import pytest
from pydantic import TypeAdapter

from jaxdigits.data import Dataset, load_data
from jaxdigits.errors import UserError
from jaxdigits.preprocessing.input_spec import InputSpec, prepare_inputs, prepare_training_inputs


def make_split(x):
    return Dataset(x).splits["all"]


def make_spec(x):
    return prepare_training_inputs(make_split(x), image_size=None)[1]


@pytest.fixture
def points_spec(load_text):
    return prepare_training_inputs(load_text("Petal Width,y,label\n1,2,a\n3,4,b\n"), image_size=None)[1]


def test_input_spec_round_trips_through_json(points_spec):
    adapter = TypeAdapter(InputSpec)
    assert adapter.validate_json(adapter.dump_json(points_spec)) == points_spec


@pytest.mark.parametrize(
    "text",
    [
        "Y,petal_width\n6.5,5\n",  # `y` is also a default name for the target
        "id,note,y,date,PETAL WIDTH,label,spare\n9,fine,6.5,2020-01-01,5,,\n",
        "5,6.5\n",
    ],
)
def test_prepare_inputs_selects_columns_by_name(load_text, points_spec, text):
    x = prepare_inputs(load_text(text), points_spec)
    assert (x.tolist(), x.dtype) == ([[5, 6.5]], np.float32)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y,other\n1,2\n", "add the columns 'Petal Width'"),
        ("petal_width,y,z\n1,2,3\n,4,5\n", "line 3, column 'petal_width'"),
        ("1.5,2,3\n", "3 features, but the model takes 2"),
    ],
)
def test_prepare_inputs_rejects_missing_or_invalid_column(load_text, points_spec, text, message):
    with pytest.raises(UserError, match=message):
        prepare_inputs(load_text(text), points_spec)


def test_prepare_inputs_rejects_invalid_column_when_matching_by_position(load_text):
    with pytest.raises(UserError, match="column 'b'"):
        prepare_inputs(load_text("a,b,c\n1,2,3\n4,,6\n"), make_spec(np.zeros((1, 2))))


def test_prepare_inputs_reshapes_only_flattened_rows():
    images = np.arange(60).reshape(2, 5, 6)
    np.testing.assert_array_equal(prepare_inputs(make_split(images.reshape(2, 30)), make_spec(images))[..., 0], images)
    with pytest.raises(UserError, match="6x5x1 images, but the model takes 5x6x1"):
        prepare_inputs(make_split(images.reshape(2, 6, 5)), make_spec(images))
    with pytest.raises(UserError, match=r"x\[None\]"):
        prepare_inputs(make_split(images[0]), make_spec(images))


def test_prepare_inputs_converts_between_standard_pixel_ranges(digits, write_image, tmp_path):
    pixels = digits[0][..., None]
    restored = prepare_inputs(make_split(pixels / 255), make_spec(pixels))
    assert restored.dtype == np.uint8
    np.testing.assert_array_equal(restored, pixels)
    np.testing.assert_allclose(
        prepare_inputs(make_split(pixels / 256), make_spec(pixels)), pixels * (255 / 256), rtol=1e-6
    )
    for split in (make_split(pixels[:1]), load_data(write_image(tmp_path / "a.png", digits[0][0])).splits["all"]):
        np.testing.assert_allclose(prepare_inputs(split, make_spec(pixels / 255)), pixels[:1] / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [((0, 255), (-0.42, 2.82)), ((0, 255), (0, 65535)), ((0, 1), (-1, 1)), ((0, 16), (0, 255)), ((0, 40), (0, 1))],
)
def test_prepare_inputs_rejects_other_pixel_ranges(expected, actual):
    with pytest.raises(UserError, match="was trained on"):
        prepare_inputs(
            make_split(np.linspace(*actual, 50).reshape(2, 5, 5)),
            make_spec(np.linspace(*expected, 25).reshape(1, 5, 5)),
        )


@pytest.mark.parametrize("level", [0, 9])
def test_prepare_inputs_does_not_rescale_dark_images(digits, level):
    dark = (digits[0][:1, :, :, None] > 0) * level
    np.testing.assert_array_equal(prepare_inputs(make_split(dark), make_spec(digits[0])), dark)


def test_prepare_training_inputs_does_not_resize_arrays_by_default(digits):
    assert prepare_training_inputs(make_split(digits[0]), image_size=(8, 8))[1].shape == (28, 28, 1)
