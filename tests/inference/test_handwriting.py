"""`predict` and `evaluate` with `handwriting=True`."""

import io
import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

import jaxdigits as jd
from jaxdigits.cli import main
from jaxdigits.errors import log
from jaxdigits.runs.run import Ensemble
from tests.support.training import fit

TRAIN, TEST = (jd.load_data("mnist-sample").splits[name] for name in ("train", "test"))
IMAGES, LABELS = np.asarray(TEST.x[:100]), TEST.y[:100]
PAGES = np.pad(220 - IMAGES // 2, ((0, 0), (5, 30), (20, 3), (0, 0)), constant_values=220)
PAGES_WITH_BLANK = np.stack([PAGES[0], np.full_like(PAGES[1], 220), *PAGES[2:4]])
RECIPE = jd.Recipe(model=(jd.Dense(64),), optimizer=jd.Optimizer(learning_rate=0.003), epochs=3, validation=0)
DIGIT = 3


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return jd.load(fit(RECIPE, jd.Dataset(TRAIN.x, TRAIN.y), out=tmp_path_factory.mktemp("handwriting")).path)


@pytest.fixture(scope="module")
def digit_image(run):
    """The image of `DIGIT` with the most confident prediction, enlarged."""
    index = np.argmax(jd.predict(run, IMAGES).confidence * (LABELS == DIGIT))
    return Image.fromarray(IMAGES[index, ..., 0]).resize((140, 140), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def page_labels(run):
    """The predictions for `PAGES_WITH_BLANK` before one page was erased."""
    return jd.predict(run, PAGES[:4], handwriting=True).labels


@pytest.mark.parametrize(
    "pages", [PAGES, PAGES / 255, PAGES.repeat(3, axis=3), IMAGES], ids=["uint8", "float", "rgb", "mnist"]
)
def test_accuracy_on_pages_is_close_to_accuracy_on_digits(run, pages):
    baseline = jd.evaluate(run, jd.Dataset(IMAGES, LABELS)).accuracy
    assert baseline > 0.8
    assert jd.evaluate(Ensemble((run, run)), jd.Dataset(pages, LABELS), handwriting=True).accuracy > baseline - 0.06


def test_predict_reads_transparent_colored_and_rotated_files(run, digit_image, tmp_path):
    for color in ("white", "black", "yellow"):
        drawing = Image.new("RGB", digit_image.size, color)
        drawing.putalpha(digit_image)
        drawing.save(tmp_path / f"{color}.png")
    page = Image.new("RGB", (3000, 4000), (200, 190, 170))
    page.paste("navy", (1900, 900), digit_image)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    page.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif)
    assert jd.predict(run, tmp_path, handwriting=True).labels.tolist() == [DIGIT] * 4


def test_predict_marks_only_blank_page(run, page_labels, caplog):
    predictions = jd.predict(run, PAGES_WITH_BLANK, handwriting=True)
    assert predictions.labels.tolist() == [page_labels[0], "blank", *page_labels[2:]]
    assert predictions.blank.tolist() == [False, True, False, False]
    assert "no ink found: 'row 2'" in caplog.text


def test_csv_and_submission_show_blank_page(run, page_labels, tmp_path):
    predictions = jd.predict(run, PAGES_WITH_BLANK, handwriting=True)
    predictions.to_csv(text := io.StringIO(), probabilities=True)
    assert text.getvalue().splitlines()[2] == "2,blank" + "," * 11
    predictions.to_submission(tmp_path / "submission.csv")
    assert (tmp_path / "submission.csv").read_text().splitlines()[1:3] == [f"1,{page_labels[0]}", "2,blank"]


def test_evaluate_counts_blank_page_as_error(run, page_labels):
    labels = page_labels.copy()
    labels[1] = 0
    evaluation = jd.evaluate(run, jd.Dataset(PAGES_WITH_BLANK, labels), handwriting=True)
    assert (evaluation.accuracy, evaluation.to_dict()["blank"], evaluation.confusion.sum()) == (0.75, 1, 3)
    assert evaluation.mistakes().tolist() == [1]


def test_predict_rejects_dark_on_light_file_without_handwriting(run, digit_image, tmp_path):
    Image.eval(digit_image, lambda value: 140 - value // 3).save(tmp_path / "dim.jpg")
    digit_image.save(tmp_path / "mnist.png")
    with pytest.raises(jd.UserError, match=r"dim\.jpg.*--handwriting"):
        jd.predict(run, tmp_path)


def test_evaluate_rejects_dark_on_light_array_without_handwriting(run):
    with pytest.raises(jd.UserError, match=r"row 1.*handwriting=True"):
        jd.evaluate(run, jd.Dataset(255 - IMAGES, LABELS))


def test_warm_start_on_dark_strokes_updates_polarity(run):
    inverted_run = fit(RECIPE, jd.Dataset(255 - TRAIN.x, TRAIN.y), init=run)
    baseline = jd.evaluate(inverted_run, jd.Dataset(255 - IMAGES, LABELS)).accuracy
    assert jd.evaluate(inverted_run, jd.Dataset(PAGES, LABELS), handwriting=True).accuracy > baseline - 0.1 > 0.5


def test_photo_model_accepts_dark_on_light_images_but_rejects_handwriting():
    noise = np.random.default_rng(0).integers(0, 256, TRAIN.x.shape, dtype="u1")
    photo_run = fit(RECIPE, jd.Dataset(noise, TRAIN.y))
    assert len(jd.predict(photo_run, 255 - IMAGES)) == len(IMAGES)
    with pytest.raises(jd.UserError, match="trained on other images"):
        jd.predict(photo_run, PAGES, handwriting=True)


def test_run_without_stroke_statistics_uses_mnist_defaults(run):
    stripped_run = replace(run, problem=replace(run.problem, inputs=replace(run.problem.inputs, framing=None)))
    actual, expected = (jd.predict(each, PAGES, handwriting=True).labels for each in (stripped_run, run))
    assert np.mean(actual == expected) > 0.95


@pytest.mark.parametrize("image", [PAGES[0, ..., 0], PAGES[0].repeat(3, axis=2)], ids=["grayscale", "rgb"])
def test_predict_rejects_image_without_batch_axis(run, image):
    with pytest.raises(jd.UserError, match=r"x\[None\]"):
        jd.predict(run, image, handwriting=True)


def test_commands_accept_handwriting_flag(run, digit_image, tmp_path, monkeypatch, capsys):
    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxdigits", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, [] if name == "handlers" else getattr(log, name))
    (directory := tmp_path / str(DIGIT)).mkdir()
    Image.eval(digit_image, lambda value: 255 - value).save(directory / "a.png")
    Image.new("L", (50, 50), 200).save(directory / "b.png")
    assert run_cli("predict", run.path, directory) == (2, "")
    rows = run_cli("predict", run.path, directory, "--handwriting")[1].splitlines()
    assert [row.split(",")[1] for row in rows] == ["label", str(DIGIT), "blank"]
    metrics = json.loads(run_cli("evaluate", run.path, "--data", tmp_path, "--handwriting", "--json")[1])
    assert (metrics["accuracy"], metrics["blank"]) == (0.5, 1)
