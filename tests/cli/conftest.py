"""A working directory with small data files and one trained run, shared by the commands' tests."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.command_line import get_output


@pytest.fixture(scope="session")
def labels():
    return np.random.default_rng(1).integers(0, 4, 130)


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory, labels):
    """A Kaggle download and other files of 4x4 images, whose label is the index of their bright row."""
    images = np.random.default_rng(0).integers(0, 60, (130, 4, 4)) + 190 * np.eye(4, dtype=int)[labels, :, None]
    table = pd.DataFrame(images.reshape(130, 16)).add_prefix("pixel").assign(label=labels)
    with chdir(directory := tmp_path_factory.mktemp("commands")):
        Path("kaggle").mkdir()
        table[:100].to_csv("kaggle/train.csv", index=False)
        table[100:].drop(columns="label").to_csv("kaggle/test.csv", index=False)
        pd.DataFrame({"Id": range(30), "Digit": 0}).to_csv("kaggle/sample_submission.csv", index=False)
        table[95:].to_csv("holdout.csv", index=False)
        table[100:].assign(label=4).to_csv("unknown_class.csv", index=False)
        np.savez("named.npz", a=images[:100], b=labels[:100])
        np.savez("named_test.npz", a=images[100:], b=labels[100:])
        np.savez("large.npz", x=np.zeros((2, 5, 5)), y=[0, 1])
    return directory


@pytest.fixture(autouse=True)
def enter_data_directory(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)


@pytest.fixture(scope="session")
def train_command():
    return "train mnist-linear --devices 1 --set batch_size=20 --set optimizer.learning_rate=0.05"


@pytest.fixture(scope="session")
def train_result(data_directory, train_command):
    """The JSON output of training the directory `run`."""
    with chdir(data_directory):
        return get_output(f"{train_command} --data kaggle --test holdout.csv --out run --epochs 4 --seed 3 --json")
