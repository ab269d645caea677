"""Every release must load, predict from and resume the runs in `tests/fixtures`. A released fixture never changes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.checkpoint.run_directory import FORMAT
from jaxdigits.cli import app

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1))
def directory(request, tmp_path):
    return shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "fixture")


def test_stored_run_loads_and_predicts(directory):
    run, expected = jd.load(directory / "run"), np.load(directory / "expected.npz")
    assert (run.weights_sha256, run.classes) == (expected["weights_sha256"], ("low", "middle", "top"))
    np.testing.assert_allclose(jd.predict(run, expected["x"]).probabilities, expected["probabilities"], atol=1e-5)


def test_stored_run_resumes_with_more_epochs(directory):
    stored, expected = jd.load(directory / "run"), np.load(directory / "expected.npz")
    data = jd.Dataset(expected["x"], expected["y"])
    run = jd.fit(stored.recipe, data, epochs=4, out=stored.path, resume=True, devices=1, progress=False)
    assert run.resumed_from_step == stored.steps < run.steps
    np.testing.assert_allclose(run.history.validation_loss, expected["validation_loss_of_4_epochs"], rtol=1e-3)


def test_stored_study_loads_predicts_and_resumes_with_more_seeds(directory):
    study, expected = jd.load(directory / "study"), np.load(directory / "expected.npz")
    assert study.scores == expected["study_scores"].tolist()
    np.testing.assert_array_equal(study.out_of_fold.probabilities, expected["study_out_of_fold"])
    predicted = jd.predict(study, expected["x"]).probabilities
    np.testing.assert_allclose(predicted, expected["study_probabilities"], atol=1e-5)

    data = jd.Dataset(expected["x"], expected["y"])
    extended = jd.cross_validate(study.recipe, data, 2, seeds=2, out=study.path, resume=True, devices=1, progress=False)
    assert [member.seed for member in extended.members] == [0, 1, 0, 1]
    assert [run.resumed_from_step > 0 for run in extended.runs] == [True, False, True, False]


@pytest.mark.parametrize("name", ["[course] run", "moved"])
def test_run_without_merged_database_loads_and_resumes(tmp_path, name):
    """Release 0.1.0 wrote this run under a path with brackets, and could not load it."""
    directory = shutil.copytree(FIXTURES / "format-1-unmerged", tmp_path / name)
    assert not (directory / "run/checkpoints/1/arrays/manifest.ocdbt").exists()
    stored, expected = jd.load(directory / "run"), np.load(directory / "expected.npz")
    assert stored.weights_sha256 == expected["weights_sha256"]
    data = jd.Dataset(expected["x"], expected["y"])
    run = jd.fit(stored.recipe, data, epochs=2, out=stored.path, resume=True, devices=1, progress=False)
    assert run.resumed_from_step == stored.steps and jd.load(run.path).weights_sha256 == run.weights_sha256


@pytest.mark.parametrize("name", ["images", "table"])
def test_run_interrupted_mid_epoch_by_release_resumes_to_its_uninterrupted_history(tmp_path, monkeypatch, capsys, name):
    """Release 0.1.0 ran the command in expected.json twice: to the end, and until a SIGINT in the second epoch.

    Both runs have BatchNorm, an EMA, and settings that 0.1.0 ignored and that a new run rejects or applies.
    """
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1-interrupted" / name, tmp_path / name))
    expected = json.loads(Path("expected.json").read_text())
    for resumed_from_step in (expected["interrupted_at_step"], expected["history"][-1]["step"]):
        app(expected["arguments"], standalone_mode=False)
        assert json.loads(capsys.readouterr().out)["resumed_from_step"] == resumed_from_step
    run = jd.load("run")
    history = run.history.reset_index().to_dict("records")
    for row, expected_row in zip(history, expected["history"], strict=True):
        assert {key: row[key] for key in expected_row} == pytest.approx(expected_row, rel=1e-4)
    assert run.validation.loss == pytest.approx(expected["validation_loss"], rel=1e-4)


@pytest.mark.parametrize(("change", "message"), [({"format": FORMAT + 1}, "Upgrade"), ({"data": None}, "was edited")])
def test_load_rejects_newer_or_edited_manifest(directory, change, message):
    path = directory / "run" / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(jd.UserError, match=message):
        jd.load(path.parent)
