"""Runs and studies at `gs://` URLs, against an emulator on loopback."""

import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import fsspec.config
import pytest

import jaxdigits as jd
from jaxdigits.training.job import SaveError
from jaxdigits.utils.filesystem import StorageError, write_atomically
from tests.support.fault_injection import get_training_result, make_bar_dataset
from tests.support.gcs_emulator import BUCKET, GcsEmulator

RECIPE = jd.Recipe(batch_size=16, epochs=2, validation=0.25)
OPTIONS = {"devices": 1, "progress": False}


@pytest.fixture(scope="session", autouse=True)
def emulator(tmp_path_factory):
    """Session-scoped, because the clients read their environment once."""
    with GcsEmulator() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.build_environment(tmp_path_factory.mktemp("gcloud")).items():
            patch.delenv(name, raising=False) if value is None else patch.setenv(name, value)
        assert "gcsfs" not in sys.modules
        fsspec.config.set_conf_env(fsspec.config.conf)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def url(emulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    emulator.objects.clear()
    emulator.forbidden_pattern = None
    yield f"gs://{BUCKET}/my run"
    assert not any(tmp_path.iterdir()) and not Path("/gs", BUCKET).exists()


def fit(out, **options):
    return jd.fit(RECIPE, make_bar_dataset(), out=out, **OPTIONS | options)


def list_checkpoints(emulator):
    return sorted({name.split("/")[2] for name in emulator.objects if "/checkpoints/" in name})


def test_fit_saves_resumes_and_loads(url, emulator):
    for epochs in (1, 2, 3):
        run = fit(url, epochs=epochs, resume=True)
    assert (str(run.path), run.resumed_from_step) == (url, 10)
    assert get_training_result(jd.load(url)) == get_training_result(run) == get_training_result(fit(None, epochs=3))
    assert get_training_result(fit(None, init=url)) == get_training_result(fit(None, init=run))
    assert list_checkpoints(emulator) == ["2", "3"]
    with pytest.raises(jd.UserError, match="already holds a run"):
        fit(url)


def test_resume_ignores_and_replaces_uncommitted_checkpoint(url, emulator, caplog):
    first, second = fit(url, epochs=1), fit(url, resume=True)
    del emulator.objects["my run/checkpoints/2/commit_success.txt"]
    assert jd.load(url).weights_sha256 == first.weights_sha256
    assert get_training_result(fit(url, resume=True)) == get_training_result(second)
    assert list_checkpoints(emulator) == ["1", "2"] and "corrupt" not in caplog.text


@pytest.mark.parametrize("pattern", ["2/arrays/.*d/", "2/facts/metadata"])
def test_load_distinguishes_denied_read_from_corruption(url, emulator, caplog, pattern):
    first, _ = fit(url, epochs=1), fit(url, resume=True)
    emulator.forbidden_pattern = pattern
    with pytest.raises(StorageError, match=r"Cannot read .*checkpoints/2"):
        jd.load(url)
    emulator.forbidden_pattern = None
    for name, (generation, content) in list(emulator.objects.items()):
        if re.search(pattern, name):
            emulator.objects[name] = generation, content[:10]
    assert jd.load(url).weights_sha256 == first.weights_sha256 and "2 is corrupt" in caplog.text


def test_overwrite_keeps_previous_run_until_saved(url, emulator):
    previous = fit(url)
    emulator.forbidden_pattern = "checkpoints/2/facts"
    with pytest.raises(SaveError) as failure:
        fit(url, seed=1, overwrite=True)
    emulator.forbidden_pattern = None
    assert get_training_result(jd.load(url)) == get_training_result(previous)
    expected = get_training_result(failure.value.run)
    assert get_training_result(fit(url, seed=1, resume=True)) == get_training_result(jd.load(url)) == expected
    assert list_checkpoints(emulator) == ["2"]


def test_study_saves_resumes_overwrites_and_loads(url, emulator):
    jd.repeat(RECIPE, make_bar_dataset(), 1, out=url, **OPTIONS)
    extended = jd.repeat(RECIPE, make_bar_dataset(), 2, out=url, resume=True, **OPTIONS)
    assert [run.resumed_from_step for run in extended.runs] == [10, 0]
    assert jd.load(url).to_dict() == extended.to_dict()
    jd.repeat(RECIPE, make_bar_dataset(), [7], out=url, overwrite=True, **OPTIONS)
    assert [member.seed for member in jd.load(url).members] == [7]
    assert {name.split("/")[1] for name in emulator.objects} == {"study.json", "members-2"}


def test_train_command_accepts_urls(url):
    with pytest.raises(jd.UserError, match="is not a run"):  # fills this process's listing cache
        jd.load(url)
    arguments = ["train", "mnist-linear", "--data=mnist-sample", "--epochs=1", "--devices=1", f"--out={url}", "--json"]
    result = subprocess.run([sys.executable, "-m", "jaxdigits", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["path"], summary["weights_sha256"]) == (url, jd.load(url).weights_sha256)


def test_loaded_run_predicts_evaluates_and_reports(url, emulator):
    expected, run, data = fit(url), jd.load(url), make_bar_dataset()
    assert jd.predict(run, data).labels.tolist() == jd.predict(expected, data).labels.tolist()
    assert jd.evaluate(run, data).loss == jd.evaluate(expected, data).loss
    for _ in range(2):  # the second replaces the first
        assert str(jd.report(run)) == f"{url}/report.html"
    assert emulator.objects["my run/report.html"][1].startswith(b"<!doctype html>")


def test_replacing_uploads_only_on_success(url, emulator):
    with write_atomically(f"{url}/report.html") as temporary_path:
        temporary_path.write_text("complete")
    with pytest.raises(KeyError), write_atomically(f"{url}/report.html") as temporary_path:
        temporary_path.write_text("partial")
        raise KeyError
    assert emulator.objects["my run/report.html"][1] == b"complete"


def test_fit_rejects_missing_bucket():
    with pytest.raises(jd.UserError, match="Cannot write to gs://missing-bucket/run"):
        fit("gs://missing-bucket/run")


@pytest.mark.parametrize("out", ["s3://bucket/run", "gs://", f"gs://{BUCKET}/run*", Path(f"gs://{BUCKET}/run")])
def test_fit_rejects_unsupported_url(url, out):
    with pytest.raises(jd.UserError, match="Unsupported URL"):
        fit(out)


def test_report_does_not_overwrite_other_objects(url):
    run = fit(url)
    with pytest.raises(jd.UserError, match="is not a jaxdigits report"):
        jd.report(run, out=f"{url}/run.json")


def test_save_writes_and_overwrites_run(url):
    first, second = fit(None).save(url), fit(None, seed=1)
    with pytest.raises(jd.UserError, match="already holds a run"):
        second.save(url)
    assert (str(first.path), jd.load(url).weights_sha256) == (url, first.weights_sha256)
    second.save(url, overwrite=True)
    assert jd.load(url).weights_sha256 == second.weights_sha256 != first.weights_sha256
