import json
from contextlib import chdir

import pytest

from jaxdigits.cli.study import parse_grid
from tests.support.command_line import get_output, run_command

STUDY = "study mnist-linear --data kaggle/train.csv --devices 1 --epochs 2 --set batch_size=20"


@pytest.fixture(scope="module")
def study_result(data_directory):
    with chdir(data_directory):
        return run_command(f"{STUDY} --seeds 2 --out study --json")


def test_study_json_has_documented_keys(study_result):
    study = json.loads(study_result.stdout)
    assert " ".join(study) == (
        "recipe path members diverged best_settings split metric mean std interval ensemble table seconds"
    )
    assert (study["members"], study["split"], study["ensemble"]["examples"]) == (2, "validation", 10)
    assert study["interval"][0] <= study["mean"] <= study["interval"][1]
    assert study["seconds"].keys() == {"load", "compile", "train", "evaluate", "total"}


def test_study_prints_progress_line_for_each_member(study_result):
    assert "1/2  seed-0  validation accuracy" in study_result.stderr
    assert "2/2  seed-1  validation accuracy" in study_result.stderr


def test_evaluate_and_predict_accept_study_directory(study_result):
    assert get_output("evaluate study --data kaggle/train.csv --json")["seen_in_training"] == 90
    assert len(get_output("predict study kaggle/test.csv --tta 1").splitlines()) == 31


def test_compare_json_has_documented_keys(study_result):
    comparison = get_output("compare study study --json")
    assert " ".join(comparison) == "split metric difference interval p_value alpha diverged significant"
    assert (comparison["difference"], comparison["p_value"], comparison["significant"]) == (0, 1, False)


def test_study_cross_validates_with_folds():
    table = get_output(f"{STUDY} --folds 2 --json")["table"]
    assert [row["name"] for row in table] == ["fold-0-seed-0", "fold-1-seed-0"]


def test_study_sweeps_grid_with_folds():
    stdout = get_output(f"{STUDY} --folds 2 --grid optimizer.learning_rate=1e-6,0.3")
    assert "Chosen on validation data: optimizer.learning_rate=0.3" in stdout and "Members: 4," in stdout


def test_parse_grid_reads_values_as_settings():
    axes = ["optimizer=sgd, adam", "patience=none,2", "optimizer.betas=[0.8,0.9],[0.9,0.99]"]
    expected = {"optimizer": ["sgd", "adam"], "patience": [None, 2], "optimizer.betas": [[0.8, 0.9], [0.9, 0.99]]}
    assert parse_grid(axes) == expected
