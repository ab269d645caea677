import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image
from scipy.special import softmax

import jaxdigits as jd
from jaxdigits.inference import api
from tests.support.training import fit

IMAGES = np.random.default_rng(0).integers(0, 256, (70, 8, 8, 1), dtype="u1")
CLASSES = np.array(["ant", "bee", "cat"])
LABELS = CLASSES[np.arange(70) % 3]
HELD_OUT_IMAGES, HELD_OUT_LABELS = IMAGES[60:], LABELS[60:]
TABLE = pd.DataFrame(np.random.default_rng(1).normal(size=(20, 3)), columns=["x", "y", "price"])
RECIPE = jd.Recipe(batch_size=20, epochs=2, validation=0)


@pytest.fixture(scope="module", autouse=True)
def use_one_device():
    """A batch is rounded up to a multiple of the device count, which would make small batch sizes equivalent."""
    devices = api.get_devices()[:1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "get_devices", lambda platform=None: devices)
        yield


@pytest.fixture(scope="module")
def run():
    data = jd.Dataset(IMAGES[:60], LABELS[:60], validation=(HELD_OUT_IMAGES, HELD_OUT_LABELS))
    model = [jd.Dense(5, "tanh"), jd.Dropout(0.5)]
    return fit(RECIPE, data, model=model, augment={"rotation_degrees": 90}, scaling="unit")


@pytest.fixture(scope="module")
def expected(run):
    """The probabilities of the held-out images, computed in NumPy."""
    first, last = (run.weights.params[name] for name in ("Dense_0", "Dense_1"))
    hidden = np.tanh(HELD_OUT_IMAGES.reshape(10, -1) / 255 @ first["kernel"] + first["bias"])
    return softmax(hidden @ last["kernel"] + last["bias"], axis=1)


@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_evaluate_counts_each_example_once(run, expected, batch_size):
    evaluation = jd.evaluate(run, jd.Dataset(HELD_OUT_IMAGES, HELD_OUT_LABELS), batch_size=batch_size)
    assert evaluation.examples == 10
    assert evaluation.loss == pytest.approx(-np.log(expected[HELD_OUT_LABELS[:, None] == CLASSES]).mean(), abs=1e-6)


@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_predict_is_independent_of_batch_size(run, expected, batch_size):
    actual = jd.predict(run, HELD_OUT_IMAGES, batch_size=batch_size).probabilities
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_evaluate_counts_error_in_last_partial_batch(run, expected):
    class_indices = expected.argmax(1)
    class_indices[-1] = (class_indices[-1] + 1) % 3
    assert jd.evaluate(run, jd.Dataset(HELD_OUT_IMAGES, CLASSES[class_indices]), batch_size=4).accuracy == 0.9


def test_validation_uses_normalization_without_augmentation_or_dropout(run, expected):
    np.testing.assert_allclose(run.validation.outputs, expected, atol=1e-6)


def test_evaluate_separates_training_examples(run):
    evaluation = jd.evaluate(run, jd.Dataset(IMAGES[53:], LABELS[53:]))
    assert (evaluation.seen_in_training, evaluation.accuracy_unseen) == (7, run.validation.accuracy)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["forward", "reversed"])
def test_predict_preserves_file_order_and_ids(run, expected, tmp_path, order):
    paths = [str(tmp_path / f"{name}.png") for name in (5, 3, 10, 1, 7, 2, 4)]
    for path, image in zip(paths, HELD_OUT_IMAGES, strict=False):
        Image.fromarray(image[..., 0]).save(path)
    predictions = jd.predict(run, paths[order], batch_size=4)
    assert predictions.ids.tolist() == paths[order]
    np.testing.assert_allclose(predictions.probabilities, expected[:7][order], atol=1e-6)


def test_evaluate_keeps_class_indices_with_empty_class_directory(run, tmp_path):
    for name in CLASSES:
        (tmp_path / name).mkdir()
    for name, image in zip(["ant", "cat"], HELD_OUT_IMAGES, strict=False):
        Image.fromarray(image[..., 0]).save(tmp_path / name / "1.png")
    assert jd.evaluate(run, tmp_path).targets.tolist() == [0, 2]


def test_predict_applies_exif_orientation(run, expected, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(HELD_OUT_IMAGES[0, ..., 0])).save(tmp_path / "photo.png", exif=exif)
    np.testing.assert_allclose(jd.predict(run, tmp_path / "photo.png").probabilities, expected[:1], atol=1e-6)


@pytest.mark.parametrize(
    "x",
    [
        HELD_OUT_IMAGES / 255,
        HELD_OUT_IMAGES.astype("f8"),
        HELD_OUT_IMAGES.reshape(10, 64),
        HELD_OUT_IMAGES[..., 0].tolist(),
    ],
    ids=["unit-range", "float", "flat", "list"],
)
def test_predict_normalizes_any_pixel_format_once(run, expected, x):
    np.testing.assert_allclose(jd.predict(run, x).probabilities, expected, atol=1e-6)


PARTLY_LABELED_DATA = jd.Dataset(
    IMAGES[:9], LABELS[:9], validation=(HELD_OUT_IMAGES, HELD_OUT_LABELS), test=(HELD_OUT_IMAGES[:3], None)
)


@pytest.mark.parametrize(("split", "expected_split"), [(None, "validation"), ("train", "train")])
def test_evaluate_reports_selected_split(run, split, expected_split):
    assert jd.evaluate(run, PARTLY_LABELED_DATA, split=split).split == expected_split


def test_predict_defaults_to_test_split(run):
    assert len(jd.predict(run, PARTLY_LABELED_DATA)) == 3


def test_predict_warns_when_it_selects_validation_split(run, caplog):
    assert len(jd.predict(run, jd.Dataset(IMAGES[:9], None, validation=(HELD_OUT_IMAGES, None)))) == 10
    assert "predicts its validation split" in caplog.text


def test_layer_outputs_are_in_execution_order(run, expected):
    outputs = jd.layer_outputs(run, HELD_OUT_IMAGES)
    assert list(outputs) == ["Dense_0", "Dropout_0", "Dense_1"]
    np.testing.assert_allclose(softmax(outputs["Dense_1"], axis=1), expected, atol=1e-6)


@pytest.fixture(scope="module")
def table_run():
    return fit(RECIPE, TABLE, target="price", task="regression")


@pytest.mark.parametrize(
    "table",
    [
        TABLE[["y", "x"]],
        TABLE[["price", "y", "x"]],
        TABLE.assign(price=TABLE["price"].where(TABLE.index > 3), note="text", id=range(20)),
        TABLE[["x", "y"]].to_numpy(),
    ],
    ids=["reordered", "with-target", "extra-columns", "array"],
)
def test_predict_selects_feature_columns(table_run, table):
    np.testing.assert_allclose(jd.predict(table_run, table).labels, jd.evaluate(table_run, TABLE).outputs, atol=1e-6)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE[["x", "y"]], "Add the column 'price'"),
        (TABLE.assign(price=TABLE["price"].where(TABLE.index != 2)), "row 3, column 'price'"),
    ],
)
def test_evaluate_names_missing_target(table_run, table, message):
    with pytest.raises(jd.UserError, match=message):
        jd.evaluate(table_run, table)


def test_predict_ignores_target_column_of_pixel_table():
    table = pd.DataFrame(IMAGES.reshape(70, 64)).add_prefix("f").assign(digit=np.arange(70) % 2)
    run = fit(RECIPE, table, target="digit")
    np.testing.assert_array_equal(jd.predict(run, table).outputs, jd.predict(run, IMAGES).outputs)
