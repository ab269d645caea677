"""What all commands share: exit statuses, error messages, startup and URL arguments."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import jaxdigits as jd
from tests.support.command_line import get_output, run_command

ERROR_MESSAGES = {
    "train --data kagle": "Did you mean 'kaggle'?",
    "train mnist-cn": "Did you mean 'mnist-cnn'?",
    "train missing.toml": "missing.toml",
    "train --set epoch=3": "Did you mean 'epochs'?",
    "train --set epochs": "KEY=VALUE",
    "train --epochs 0": "epochs=0",
    "train cats-dogs": "--data",
    "train points-mlp": "--data",
    "train --target price": "--data",
    "train --data kaggle --platform tpu": "tpu",
    "train --data kaggle --resume": "--out",
    "train mnist-cnn --data kaggle": "too small",
    "train --data kaggle/test.csv": "no labels",
    "train --data kaggle --target price": "no column 'price'",
    "train --data named.npz": "--keys",
    "TRAIN --data kaggle --out run": "already holds a run",
    "TRAIN --data kaggle --test unknown_class.csv": "label 4 in row 1 of unknown_class.csv",
    "TRAIN --data kaggle --epochs 4 --set optimizer.learning_rate=1e38": "NaN",
    "evaluate nowhere --data holdout.csv": "nowhere",
    "evaluate run --data unknown_class.csv": "0 to 3",
    "evaluate run --data large.npz": "5x5x1 images, but the model takes 4x4x1",
    "evaluate run --data kaggle --split test": "no labels",
    "evaluate run --data kaggle --split tset": "Did you mean 'test'?",
    "predict run large.npz": "5x5x1",
    "predict run kaggle --submission": "--out",
    "predict run kaggle --submission --probabilities --out a.csv": "--probabilities",
    "predict run holdout.csv --out holdout.csv": "one of the inputs",
    "predict run holdout.csv --out a.csv --like kaggle/sample_submission.csv": "30 rows for 35 predictions",
    "predict run kaggle --out a.csv --like missing.csv": "missing.csv",
    "predict run kaggle --out kaggle/test.csv/a.csv": "Cannot write",
    "report kaggle": "not a run",
    "report run --data holdout.csv": "does not match the run's training set",
    "study mnist-linear --data kaggle --grid epochs": "--grid takes",
    "study mnist-linear --data kaggle --trials 2": "--trials needs",
    "study mnist-linear --data kaggle --folds 0": "folds=0",
    "compare run run": "One run",
    "bench --batch-size 0": "batch_size=0",
}


@pytest.mark.parametrize("arguments", ERROR_MESSAGES)
def test_user_error_exits_with_status_2_and_short_message(train_result, train_command, arguments):
    result = run_command(arguments.replace("TRAIN", train_command))
    message = result.stderr.splitlines()[-1]
    assert (result.status, result.stdout) == (2, "")
    assert message.startswith("Error: ")
    assert ERROR_MESSAGES[arguments] in message
    assert len(message) < 450


def test_version_option_prints_version():
    assert get_output("--version") == f"jaxdigits {jd.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "function"),
    [
        ("train --out", "jaxdigits.fit"),
        ("train --tensorboard", "jaxdigits.fit"),
        ("study mnist-linear --data kaggle --out", "jaxdigits.repeat"),
        ("export run --out", "jaxdigits.export"),
        ("report run --out", "jaxdigits.report"),
        ("predict run kaggle --out", "jaxdigits.evaluation.predictions.Predictions.to_csv"),
        ("predict run kaggle --submission --out", "jaxdigits.evaluation.predictions.Predictions.to_submission"),
        ("bench --trace", "jaxdigits.bench"),
    ],
)
def test_path_option_passes_url_unchanged(train_result, arguments, function):
    with mock.patch(function, side_effect=jd.UserError("Stopped before any I/O.")) as stub:
        run_command(f"{arguments} gs://bucket/name")
    assert "gs://bucket/name" in [*stub.call_args.args, *stub.call_args.kwargs.values()]


def run_with_closed_stdout(*arguments):
    """Return the stderr lines of a subprocess whose stdout is a pipe without a reader, including import times."""
    reader, writer = os.pipe()
    os.close(reader)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    environment["PYTHONPATH"] = str(Path(jd.__file__).parents[1])
    command = [sys.executable, "-X", "importtime", "-m", "jaxdigits", *arguments]
    with os.fdopen(writer) as stdout:
        process = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment)
    return process.stderr.splitlines()


def test_help_imports_no_numerical_library():
    imported = {line.rpartition("|")[2].strip() for line in run_with_closed_stdout("train", "--help")}
    assert "typer" in imported
    assert imported.isdisjoint({"jax", "numpy", "pandas"})


@pytest.mark.parametrize("arguments", [("train", "--help"), ("inspect", "large.npz")])
def test_broken_pipe_prints_no_error(arguments):
    assert [line for line in run_with_closed_stdout(*arguments) if not line.startswith("import time")] == []
