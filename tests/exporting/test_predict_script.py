"""The exported predict.py must read files exactly as jaxdigits does."""

import io
import runpy
import sys
from typing import get_args

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import jaxdigits as jd
from jaxdigits.cli import app
from jaxdigits.data.images import ImageFiles, ResizeMode

RNG = np.random.default_rng(0)
RECIPE = jd.Recipe(batch_size=8, epochs=1, validation=0)


def fit_and_export(data, directory, **settings):
    run = jd.fit(RECIPE.replace(settings), data, out=directory, devices=1, progress=False)
    app(["export", str(directory)], standalone_mode=False)
    return run, runpy.run_path(directory / "export" / "predict.py")


def run_script(script, paths, capsys, monkeypatch):
    capsys.readouterr()
    monkeypatch.setattr(sys, "argv", ["predict.py", *map(str, paths)])
    script["main"]()
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def predict_with_jaxdigits(run, data):
    jd.predict(run, data).to_csv(text := io.StringIO())
    return pd.read_csv(io.StringIO(text.getvalue()))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Return a directory of large, EXIF-rotated, transparent, grayscale and palette images."""
    directory, rotated = tmp_path_factory.mktemp("photos"), Image.Exif()
    rotated[0x0112] = 6
    image = Image.fromarray(RNG.integers(0, 256, (70, 131, 4), dtype="u1"))
    for name in ("=cat", "dog"):
        (directory / name).mkdir()
    image.convert("RGB").save(directory / "=cat/large.jpg")
    image.convert("RGB").save(directory / "=cat/rotated.jpg", exif=rotated)
    image.save(directory / "dog/transparent.png")
    image.convert("L").save(directory / "dog/grayscale.bmp")
    image.convert("RGB").convert("P").save(directory / "dog/palette.gif")
    return directory


@pytest.mark.parametrize("resize", get_args(ResizeMode))
def test_script_resizes_images_as_in_training(photos, tmp_path, resize, capsys, monkeypatch):
    run, script = fit_and_export(photos, tmp_path, image_size=(16, 8), resize=resize)
    paths = sorted(map(str, photos.glob("*/*")))
    expected = ImageFiles(tuple(paths)).decode((16, 8), 3, resize)
    np.testing.assert_array_equal(np.concatenate([script["read"](path) for path in paths]), expected)
    pd.testing.assert_frame_equal(
        run_script(script, paths, capsys, monkeypatch), predict_with_jaxdigits(run, paths), atol=1e-5
    )
    with pytest.raises(ValueError, match="integer pixel values"):
        script["predict"](expected / 255)


def test_script_converts_color_image_to_grayscale_floats(photos, tmp_path):
    run, script = fit_and_export(jd.Dataset(RNG.random((8, 6, 6, 1)), np.arange(8) % 2), tmp_path)
    path = photos / "=cat/large.jpg"
    np.testing.assert_allclose(script["predict"](script["read"](path)), jd.predict(run, path).outputs, atol=1e-5)


def test_script_rejects_paper_image_for_light_on_black_model(tmp_path):
    digits = jd.load_data("mnist-sample").splits["test"]
    _, script = fit_and_export(jd.Dataset(digits.x[:8], np.arange(8) % 2), tmp_path / "run")
    for name, pixels in (("light.png", digits.x[0]), ("paper.png", 255 - digits.x[0])):
        Image.fromarray(pixels[..., 0]).save(tmp_path / name)
    np.testing.assert_array_equal(script["read"](tmp_path / "light.png"), digits.x[:1])
    with pytest.raises(ValueError, match="--handwriting"):
        script["read"](tmp_path / "paper.png")


def test_script_selects_csv_columns_by_name(tmp_path, capsys, monkeypatch):
    table, path = pd.DataFrame({"size": RNG.normal(80, 9, 8), "new": np.arange(8) < 3}), tmp_path / "houses.csv"
    run, script = fit_and_export(jd.Dataset(table, table["size"] * 3), tmp_path / "run", task="regression")
    table.assign(street="High")[["new", "street", "size"]].to_csv(path, index=False)
    pd.testing.assert_frame_equal(run_script(script, [path], capsys, monkeypatch), predict_with_jaxdigits(run, path))
    for text, message in (("size\n1", "new"), ("size,new\nnan,1", "missing"), ("size,new\n1,5,1", "more cells")):
        path.write_text(text)
        with pytest.raises(SystemExit, match="2"):
            run_script(script, [path], capsys, monkeypatch)
        assert message in capsys.readouterr().err
