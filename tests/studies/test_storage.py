import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.training.step_runner import StepRunner

RELEASED_SWEEP = Path(__file__).parents[1] / "fixtures/format-1-sweep"
LEARNING_RATE = "optimizer.learning_rate"
SPACE = {LEARNING_RATE: [0.2, 40.0]}  # the first has the lower loss, and the second the higher accuracy


@pytest.fixture
def directory(seed_study, tmp_path):
    """A copy of a finished study with three seeds."""
    return shutil.copytree(seed_study.path, tmp_path / "study")


@pytest.fixture
def released_sweep(tmp_path):
    """The arguments that repeat a finished sweep of release 0.1.0, which ranked by accuracy whatever the `monitor`."""
    out = shutil.copytree(RELEASED_SWEEP / "study", tmp_path / "sweep")
    return {"data": RELEASED_SWEEP / "data.npz", "space": SPACE, "out": out, "devices": 1, "progress": False}


def test_load_restores_study(fold_study):
    loaded = jd.load(fold_study.path)
    assert loaded.to_dict() == fold_study.to_dict()
    np.testing.assert_array_equal(loaded.out_of_fold.outputs, fold_study.out_of_fold.outputs)


def test_stored_keys_extend_those_of_release(fold_study):
    paths = (RELEASED_SWEEP / "study", fold_study.path)
    released, current = (json.loads((path / "study.json").read_text()) for path in paths)
    assert (current.keys(), current["result"].keys()) == (released.keys(), released["result"].keys())
    assert current["result"]["data"].keys() == released["result"]["data"].keys()
    assert current["plan"].keys() == {*released["plan"], "explicit_settings"}
    assert current["result"]["members"][0].keys() == {
        *released["result"]["members"][0],
        "ranked_by",
        "higher_is_better",
    }


def test_load_keeps_best_candidate_of_released_sweep(released_sweep):
    study = jd.load(released_sweep["out"])
    assert study.best_settings == {LEARNING_RATE: 40.0} and study.recipe.monitor == "loss"
    assert study.table["validation_loss"].argmin() == 0


def test_resume_keeps_best_candidate_of_released_sweep(released_sweep, recipe):
    expected = jd.load(released_sweep["out"])
    for _ in range(2):  # the second call reads the result that the first one wrote
        for study in (jd.sweep(recipe, resume=True, **released_sweep), jd.load(released_sweep["out"])):
            assert study.best_settings == expected.best_settings
            assert (study.runs[0].weights_sha256, study.scores) == (expected.runs[0].weights_sha256, expected.scores)


def test_overwrite_of_released_sweep_ranks_by_loss_also_on_resume(released_sweep, recipe):
    assert jd.sweep(recipe, overwrite=True, **released_sweep).best_settings == {LEARNING_RATE: 0.2}
    assert jd.sweep(recipe, resume=True, **released_sweep).best_settings == {LEARNING_RATE: 0.2}


def test_resume_uses_stored_recipe_after_named_recipe_changes(recipe, dataset, options, tmp_path, monkeypatch):
    def register_recipe(**changes):
        monkeypatch.setitem(jd.RECIPES, "small", replace(recipe, name="small", **changes).with_explicit_settings(()))

    register_recipe()
    first = jd.sweep("small", dataset, SPACE, out=tmp_path, **options)
    register_recipe(batch_size=8, epochs=5, validation=0.4, optimizer=jd.Optimizer("adam"))
    resumed = jd.sweep("small", dataset, SPACE, seeds=2, out=tmp_path, resume=True, **options)
    assert resumed.members[::2] == first.members
    assert [(run.resumed_from_step, run.steps) for run in resumed.runs] == [(15, 15), (0, 15)]
    with pytest.raises(jd.UserError, match="batch_size was 16, now 8"):
        jd.sweep("small", dataset, SPACE, seeds=2, out=tmp_path, resume=True, batch_size=8, **options)


def test_resume_adds_seeds(directory, seed_study, recipe, dataset, options):
    study = jd.repeat(recipe, dataset, 4, out=directory, resume=True, **options)
    assert [run.resumed_from_step for run in study.runs] == [15, 15, 15, 0]
    assert study.members[:3] == seed_study.members


@pytest.mark.parametrize(
    ("change", "message"), [({"epochs": 4}, "recipe.epochs was 3, now 4"), ({"seeds": 2}, "seeds was")]
)
def test_resume_rejects_other_plan(directory, recipe, dataset, options, change, message):
    with pytest.raises(jd.UserError, match=message):
        jd.repeat(recipe, dataset, out=directory, resume=True, **{"seeds": 3} | change, **options)


def test_resume_rejects_other_data(directory, recipe, dataset, options):
    train = dataset.splits["train"]
    with pytest.raises(jd.UserError, match="fingerprint was"):
        jd.repeat(recipe, jd.Dataset(train.x + 1, train.y), 3, out=directory, resume=True, **options)


def test_resume_accepts_another_checkpoint_interval(directory, recipe, dataset, options):
    study = jd.repeat(recipe, dataset, 4, out=directory, resume=True, checkpoint_interval=0, **options)
    assert [len(list((run.path / "checkpoints").iterdir())) for run in study.runs[2:]] == [1, 2]


def test_repeat_rejects_directory_with_study(directory, recipe, dataset):
    with pytest.raises(jd.UserError, match="already holds a study"):
        jd.repeat(recipe, dataset, [5], out=directory)


def test_failed_overwrite_keeps_previous_study(directory, seed_study, recipe, dataset, options):
    with mock.patch.object(StepRunner, "launch_steps", side_effect=OSError("EIO")), pytest.raises(OSError, match="EIO"):
        jd.repeat(recipe, dataset, [5, 6, 7], out=directory, overwrite=True, **options)
    assert jd.load(directory).members == seed_study.members
    jd.repeat(recipe, dataset, [5], out=directory, overwrite=True, **options)
    assert [path.name for path in directory.glob("members-*")] == ["members-3"]


def test_overwrite_deletes_previous_study_but_not_user_files(directory, recipe, dataset, options):
    (notes := directory / "members-1/seed-1/notes.txt").write_text("written by the user")
    jd.repeat(recipe, dataset, [5], out=directory, overwrite=True, **options)
    study = jd.load(directory)
    assert ([trial.seed for trial in study.members], study.std, study.interval) == ([5], None, None)
    assert sorted((directory / "members-1").rglob("*")) == [notes.parent, notes]


def test_run_and_study_cannot_overwrite_each_other(directory, recipe, dataset):
    with pytest.raises(jd.UserError, match="holds a study"):
        jd.fit(recipe, dataset, out=directory, overwrite=True)
    with pytest.raises(jd.UserError, match="single run"):
        jd.repeat(recipe, dataset, out=directory / "members-1/seed-0", overwrite=True)


def test_load_rejects_replaced_run(directory):
    shutil.rmtree(directory / "members-1/seed-0")
    (directory / "members-1/seed-1").rename(directory / "members-1/seed-0")
    with pytest.raises(jd.UserError, match="seed-0 has changed"):
        jd.load(directory)


def test_load_rejects_corrupt_scores(directory):
    (directory / "members-1/scores.npz").write_bytes(b"PK\3\4")
    with pytest.raises(jd.UserError, match=r"scores\.npz is missing or corrupt"):
        jd.load(directory)


@pytest.mark.parametrize(("change", "message"), [({"folders": []}, "edited"), ({"format": 2}, "Upgrade")])
def test_load_rejects_edited_or_newer_record(directory, change, message):
    path = directory / "study.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(jd.UserError, match=message):
        jd.load(directory)
