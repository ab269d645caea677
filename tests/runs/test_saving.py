"""`Run.save`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.checkpoint import serialization
from tests.support.training import fit

POINTS = np.random.default_rng(0).normal(size=(100, 2)).astype("f4")
DATA = jd.Dataset(POINTS, np.where(POINTS[:, 0] > 0, "right", "left"))
RECIPE = jd.Recipe(batch_size=16, epochs=2, test=0.2)
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def run():
    return fit(RECIPE, DATA)


@pytest.fixture(scope="module")
def other_run():
    return fit(RECIPE, DATA, seed=1)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_saved_run_loads_whole(run, tmp_path, caplog):
    saved, loaded = run.save(tmp_path / "run"), jd.load(tmp_path / "run")
    assert loaded.to_dict() == saved.to_dict() == run.to_dict() | {"path": str(tmp_path / "run")}
    assert loaded.recipe == run.recipe and loaded.history.equals(run.history)
    assert jd.evaluate(loaded, DATA).seen_in_training == 70
    assert not caplog.messages


def test_save_copies_released_run(tmp_path):
    run = jd.load(FIXTURES / "format-1" / "run")
    assert jd.load(run.save(tmp_path).path).to_dict() == run.to_dict() | {"path": str(tmp_path)}


def test_callback_saves_current_epoch(tmp_path, caplog):
    fit(RECIPE, DATA, callback=lambda run: run.save(tmp_path / str(len(run.history))))
    assert jd.load(tmp_path / "1").weights_sha256 == fit(RECIPE, DATA, epochs=1).weights_sha256
    assert not caplog.messages


def test_save_replaces_run_only_with_overwrite(run, other_run, tmp_path):
    fit(RECIPE, DATA, out=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jd.UserError, match=r"already holds a run.* overwrite=True"):
        other_run.save(tmp_path)
    assert jd.load(tmp_path).weights_sha256 == run.weights_sha256
    other_run.save(tmp_path, overwrite=True)
    assert jd.load(tmp_path).weights_sha256 == other_run.weights_sha256 != run.weights_sha256
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_failed_overwrite_keeps_previous_run(run, other_run, tmp_path, monkeypatch):
    def fail_write(*arguments, **options):
        raise OSError("disk full")

    run.save(tmp_path)
    monkeypatch.setattr(serialization, "write_checkpoint", fail_write)
    with pytest.raises(jd.UserError, match="disk full"):
        other_run.save(tmp_path, overwrite=True)
    assert jd.load(tmp_path).weights_sha256 == run.weights_sha256


def test_save_rejects_study_and_foreign_files(run, tmp_path):
    shutil.copytree(FIXTURES / "format-1" / "study", tmp_path / "study")
    (tmp_path / "run.json").write_text("{}")
    expected = read_files(tmp_path)
    for name, message in {"study": "holds a study", "": "not part of a jaxdigits run", "run.json": "Cannot"}.items():
        with pytest.raises(jd.UserError, match=message):
            run.save(tmp_path / name, overwrite=True)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("epochs", [2, 3])
def test_fit_rejects_resuming_saved_run(run, tmp_path, epochs):
    expected = read_files(run.save(tmp_path).path)
    with pytest.raises(jd.UserError, match=r"no optimizer state.* `init`"):
        fit(RECIPE, DATA, out=tmp_path, resume=True, epochs=epochs)
    assert read_files(tmp_path) == expected


def test_fit_warm_starts_from_saved_run_and_overwrites_it(run, tmp_path):
    fit(RECIPE, DATA, init=run.save(tmp_path).path, out=tmp_path, overwrite=True)
    assert jd.load(tmp_path).weights_sha256 == fit(RECIPE, DATA, init=run).weights_sha256
