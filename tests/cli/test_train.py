from pathlib import Path

import jax

import jaxdigits as jd
from tests.support.command_line import get_output


def test_train_json_has_documented_keys(train_result):
    expected = {"steps": 20, "resumed_from_step": 0, "platform": jax.default_backend(), "devices": 1}
    assert {key: train_result[key] for key in expected} == expected
    validation, test = train_result["validation"], train_result["test"]
    assert (validation["examples"], test["examples"], test["accuracy"]) == (10, 35, 1)
    assert train_result["seconds"].keys() == {"load", "compile", "train", "evaluate", "total"}
    assert train_result["examples_per_second"] > 0


def test_train_saves_run_with_seed_option(train_result):
    run = jd.load("run")
    assert (run.weights_sha256, run.recipe.seed) == (train_result["weights_sha256"], 3)


def test_train_prints_evaluations_and_default_directory(train_command):
    stdout = get_output(f"{train_command} --data named.npz --test named_test.npz --keys a,b --epochs 4")
    validation, test, footer = stdout.splitlines()
    assert validation.startswith("validation: ") and test.startswith("test: accuracy 100.00%")
    assert footer.startswith(f"Saved in {Path('runs').resolve() / 'mnist-linear-'}")
