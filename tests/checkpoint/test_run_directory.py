"""The files in a run directory: those of jaxdigits and those of the user."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from etils import epath

import jaxdigits as jd
from jaxdigits.checkpoint import orbax_io, serialization
from jaxdigits.checkpoint.run_directory import RunDirectory
from jaxdigits.training.job import SaveError
from jaxdigits.utils.filesystem import StorageError
from tests.support.fault_injection import get_training_result, make_bar_dataset

DIVERGENT_SETTINGS = {"optimizer.learning_rate": 3e38}


def fit(out, **options):
    recipe = jd.Recipe(batch_size=16, epochs=2, validation=0.25)
    return jd.fit(recipe, make_bar_dataset(), out=out, devices=1, progress=False, **options)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user data")
    return path


@pytest.mark.parametrize("path_type", [str, Path])
def test_fit_and_load_accept_relative_path(tmp_path, monkeypatch, path_type):
    monkeypatch.chdir(tmp_path)
    assert get_training_result(fit(path_type("runs/a"))) == get_training_result(jd.load(path_type("runs/a")))


@pytest.mark.parametrize("name", ["", "missing"])
def test_load_rejects_directory_without_run(tmp_path, name):
    with pytest.raises(jd.UserError, match=f"{tmp_path / name} is not a run"):
        jd.load(tmp_path / name)


def test_load_in_new_process_predicts_identically_without_configuring_logging(tmp_path, monkeypatch):
    split = make_bar_dataset().splits["all"]
    data = jd.Dataset(split.x, np.array(["top", "middle", "low"])[split.y])
    run = jd.fit(
        jd.Recipe(batch_size=16, epochs=1), data, out=tmp_path / "run", devices=4, platform="cpu", progress=False
    )
    np.save(tmp_path / "x.npy", split.x)
    script = """
import json, logging, numpy, jaxdigits as jd
run = jd.load("run")
labels = jd.predict(run, numpy.load("x.npy")).labels.tolist()
print(json.dumps([run.weights_sha256, run.classes, labels, len(logging.root.handlers)]))
"""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    labels = jd.predict(run, split.x).labels.tolist()
    assert (result.stderr, json.loads(result.stdout)) == ("", [run.weights_sha256, ["low", "middle", "top"], labels, 0])


def test_fit_retains_newest_two_valid_checkpoints(tmp_path, caplog):
    for epochs in (1, 2, 3):
        third = fit(tmp_path, epochs=epochs, resume=True)
    older, newest = sorted((tmp_path / "checkpoints").iterdir(), key=lambda path: int(path.name))
    (newest / "facts" / "metadata").unlink()
    assert get_training_result(fit(tmp_path, epochs=3, resume=True)) == get_training_result(third)
    assert f"{newest} is corrupt, so the older {older} is used" in caplog.text
    assert not newest.exists() and len(list_names(newest.parent)) == 2


def test_load_rejects_checkpoint_of_another_run(tmp_path):
    fit(tmp_path / "a"), fit(tmp_path / "b", seed=1)
    shutil.copy(tmp_path / "a" / "run.json", tmp_path / "b")
    with pytest.raises(jd.UserError, match="belongs to another run"):
        jd.load(tmp_path / "b")


def test_fit_removes_created_directories_if_nothing_is_saved(tmp_path):
    with pytest.raises(jd.UserError, match="diverged"):
        fit(tmp_path / "runs" / "a", **DIVERGENT_SETTINGS)
    assert not list_names(tmp_path)


def test_overwrite_keeps_previous_run_until_saved(tmp_path):
    old, report = fit(tmp_path), write_user_file(tmp_path / "report.html")
    with pytest.raises(jd.UserError, match="diverged"):
        fit(tmp_path, overwrite=True, **DIVERGENT_SETTINGS)
    for owner, name in ((serialization, "write_checkpoint"), (RunDirectory, "write_manifest")):
        with mock.patch.object(owner, name, side_effect=jd.UserError("Disk full")), pytest.raises(SaveError):
            fit(tmp_path, overwrite=True, seed=1)
        assert get_training_result(jd.load(tmp_path)) == get_training_result(old) and report.exists()
    new = fit(tmp_path, overwrite=True, seed=1)
    assert get_training_result(jd.load(tmp_path)) == get_training_result(new) != get_training_result(old)
    assert not report.exists()


def test_overwrite_preserves_user_files(tmp_path):
    user_files = [write_user_file(tmp_path / "notes.txt"), write_user_file(tmp_path / "report.html")]
    fit(tmp_path)
    assert user_files.pop().exists()
    user_files += [write_user_file(tmp_path / "checkpoints" / name / "notes.txt") for name in ("0", "2024", "best")]
    (tmp_path / "run.json").write_text("{")
    assert get_training_result(fit(tmp_path, overwrite=True)) == get_training_result(jd.load(tmp_path))
    assert all(path.read_text() == "user data" for path in user_files)


@pytest.mark.parametrize("option", ["overwrite", "resume"])
@pytest.mark.parametrize("name", ["checkpoints/1/model.pt", "run.json"])
def test_fit_rejects_directory_of_another_program(tmp_path, name, option):
    user_file = write_user_file(tmp_path / name)
    with pytest.raises(jd.UserError, match="is not part of a jaxdigits run"):
        fit(tmp_path, **{option: True})
    assert user_file.read_text() == "user data" and len(list_names(tmp_path)) == 1


def test_fit_rejects_file_as_output_directory(tmp_path):
    with pytest.raises(jd.UserError, match=r"Cannot write to .*: Not a directory"):
        fit(write_user_file(tmp_path / "file"))


def test_locked_rejects_run_saved_since_directory_was_opened(tmp_path):
    directory = RunDirectory(tmp_path)
    fit(tmp_path)
    with pytest.raises(jd.UserError, match="Another process"), directory.locked():
        pass


@pytest.mark.parametrize("name", ["[a-c] x/**/r?n", "{é} 数字 #1 100%/run~", "12:30:/run", "link/../run"])
def test_fit_resumes_and_loads_under_special_path(tmp_path, name):
    (tmp_path / "target" / "nested").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "target" / "nested")
    for epochs in (1, 2, 3):
        run = fit(tmp_path / name, epochs=epochs, resume=True)
    assert run.resumed_from_step == 10 and get_training_result(jd.load(tmp_path / name)) == get_training_result(run)
    assert list_names(tmp_path / name / "checkpoints") == ["2", "3"]
    assert (tmp_path / name / "checkpoints/3/arrays/manifest.ocdbt").exists()  # as Orbax's own readers require


def test_fit_rejects_path_that_orbax_rewrites_before_training(tmp_path):
    with pytest.raises(jd.UserError, match="as a URL"):
        fit(tmp_path / "logs:" / "run", callback=pytest.fail)


def test_fit_keeps_local_path_local_if_epath_reads_it_as_url(tmp_path, monkeypatch):
    """The top directory of `tmp_path` takes the role of /gs and /s3, which a test cannot create."""
    monkeypatch.setattr(epath.gpath, "_URI_SCHEMES", {tmp_path.parts[1]})
    assert str(epath.Path(tmp_path)).startswith(f"{tmp_path.parts[1]}://")
    for epochs in (1, 2, 3):
        run = fit(tmp_path, epochs=epochs, resume=True)
    assert get_training_result(jd.load(tmp_path)) == get_training_result(run)
    assert list_names(tmp_path / "checkpoints") == ["2", "3"]


def test_failed_verification_keeps_older_checkpoints(tmp_path):
    _, second = fit(tmp_path, epochs=1), fit(tmp_path, resume=True)
    build_save_args = orbax_io.build_save_args

    def corrupt_arrays(arrays, metadata):
        return build_save_args(arrays | {"training_hashes": arrays["training_hashes"] + 1}, metadata)

    with mock.patch.object(orbax_io, "build_save_args", corrupt_arrays), pytest.raises(SaveError, match="verification"):
        fit(tmp_path, epochs=3, resume=True)
    assert list_names(tmp_path / "checkpoints") == ["1", "2"]
    assert get_training_result(jd.load(tmp_path)) == get_training_result(second)


@pytest.mark.parametrize("name", ["facts/metadata", "arrays/_METADATA", "arrays/manifest.ocdbt", "arrays/d", "."])
def test_io_error_causes_no_fallback_or_deletion(tmp_path, name):
    """A symbolic link to itself makes every access fail with ELOOP, also in TensorStore and for root."""
    output_directory = tmp_path / "run"
    _, second = fit(output_directory, epochs=1), fit(output_directory, resume=True)
    path = output_directory / "checkpoints" / "2" / name
    path.rename(tmp_path / "original")
    path.symlink_to(path)
    for operation in (jd.load, lambda out: fit(out, epochs=3, resume=True)):
        with pytest.raises(StorageError, match=r"Cannot read .*checkpoints.*symbolic links"):
            operation(output_directory)
    path.unlink()
    (tmp_path / "original").rename(path)
    assert get_training_result(jd.load(output_directory)) == get_training_result(second)


def test_fit_without_file_locks_saves_and_detects_second_writer(tmp_path):
    def finish_other_run(run):
        other_runs.append(fit(tmp_path, seed=1))
        return True

    other_runs = []
    with (
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")),
        pytest.raises(SaveError, match="Another process"),
    ):
        fit(tmp_path, callback=finish_other_run)
    assert get_training_result(jd.load(tmp_path)) == get_training_result(other_runs[0])
