"""What `init` and `refit` take from the source run."""

from functools import partial

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxdigits as jd
from tests.support.numerics import assert_trees_close
from tests.support.training import fit

RECIPE = jd.Recipe(model=(jd.Dense(5),), batch_size=16, epochs=1)
FEATURES = np.random.default_rng(0).normal(size=(80, 2)).astype(np.float32)
LABELS = np.where(FEATURES[:, 0] > 0, "high", "low")
TABLE = pd.DataFrame({"x": FEATURES[:, 0], "y": FEATURES[:, 1], "grade": LABELS})
AREAS = np.random.default_rng(0).normal(size=200)
HOUSES = pd.DataFrame({"area": AREAS, "rent": 2000 + 500 * AREAS, "rooms": 4 + AREAS})

refit = partial(jd.refit, devices=1, progress=False)


@pytest.fixture(scope="module")
def source_run():
    return fit(RECIPE, TABLE, target="grade", seed=1)


@pytest.fixture(scope="module")
def rent_run():
    recipe = jd.Recipe(task="regression", batch_size=8, optimizer=jd.Optimizer(learning_rate=0.3), validation=0.3)
    return fit(recipe, HOUSES[["area", "rent"]], target="rent")


@pytest.mark.parametrize("column", ["grade", "label"])
def test_warm_start_defaults_to_source_target_if_present(source_run, column):
    assert fit(RECIPE, TABLE.rename(columns={"grade": column}), init=source_run).classes == ("high", "low")


def test_warm_start_rejects_other_architecture(source_run):
    with pytest.raises(jd.UserError, match=r"another model: params\.Dense_0\.bias was \(5,\), now \(7,\)"):
        fit(RECIPE, TABLE, model=(jd.Dense(7),), init=source_run)


def test_warm_start_with_other_classes_replaces_only_output_layer(source_run):
    table = TABLE.assign(x=TABLE.x + 1, grade=np.arange(80) % 3)
    weights = fit(RECIPE.replace({"optimizer.learning_rate": 1e-9}), table, init=source_run).weights
    assert_trees_close(weights.params["Dense_0"], source_run.weights.params["Dense_0"], atol=1e-6)
    assert_trees_close(weights.scaling.inputs, source_run.weights.scaling.inputs)
    assert weights.params["Dense_1"]["bias"].shape == (3,)


def test_warm_start_initializes_optimizer_from_source_weights(source_run):
    run = fit(RECIPE, TABLE, optimizer=optax.contrib.schedule_free_sgd(1e-6), init=source_run)
    assert_trees_close(run.weights.params, source_run.weights.params, atol=1e-4)


def test_warm_start_takes_name_and_scale_of_new_target(rent_run):
    run = fit(rent_run.recipe, HOUSES[["area", "rooms"]], target="rooms", init=rent_run)
    assert jd.evaluate(run, HOUSES).mae < 0.1


def test_warm_start_keeps_target_scaling_only_for_similar_values(rent_run):
    similar, rescaled = (
        fit(rent_run.recipe, HOUSES.assign(rent=HOUSES.rent * factor), target="rent", init=rent_run)
        for factor in (1.1, 1e-3)
    )
    assert similar.weights.scaling.targets == rent_run.weights.scaling.targets
    assert rescaled.weights.scaling.targets.shift == pytest.approx(2, rel=0.1)


def test_warm_start_rejects_feature_as_target(rent_run):
    with pytest.raises(jd.UserError, match="'area' is a feature"):
        fit(rent_run.recipe, HOUSES, target="area", init=rent_run)


def test_warm_start_applies_image_size_and_scaling():
    data = jd.Dataset(np.random.default_rng(0).integers(256, size=(80, 4, 6, 1), dtype="u1"), LABELS)
    recipe = RECIPE.replace(model=(jd.GlobalPool(),), validation=0)
    run = fit(recipe, data, init=fit(recipe, data), image_size=(8, 8), scaling="unit")
    assert (run.problem.inputs.shape, run.weights.scaling.inputs.scale) == ((8, 8, 1), 255)


def test_refit_defaults_to_source_target(source_run):
    assert refit(source_run, TABLE).classes == ("high", "low")


def test_refit_trains_on_validation_examples(source_run):
    run = refit(source_run, TABLE)
    assert (source_run.problem.example_count, run.problem.example_count, run.validation) == (72, 80, None)


def test_refit_lowers_learning_rate(source_run):
    assert refit(source_run, TABLE).history.learning_rate[0] < RECIPE.optimizer.learning_rate / 10


def test_refit_accepts_optax_schedule(source_run):
    run = refit(source_run, TABLE, schedule=optax.constant_schedule(0.02), epochs=1)
    assert run.history.learning_rate[0] == pytest.approx(0.02)


def test_refit_finds_peak_of_optax_schedule_without_history():
    data = jd.Dataset(FEATURES, LABELS)
    learner = jd.Learner(RECIPE.replace(schedule=optax.linear_schedule(0, 0.5, 10)), data)
    run = jd.make_run(learner, learner.init(jax.random.key(0))._replace(step=np.int32(4)))
    assert refit(run, data).recipe.optimizer.learning_rate == pytest.approx(0.02)


def test_refit_defaults_to_source_npz_keys_if_present(tmp_path):
    np.savez(tmp_path / "named.npz", inputs=FEATURES, grades=LABELS, x=FEATURES, y=np.arange(80) % 3)
    np.savez(tmp_path / "default.npz", x=FEATURES, y=LABELS)
    source_run = fit(RECIPE, jd.load_data(tmp_path / "named.npz", keys=("inputs", "grades")))
    for name in ("named.npz", "default.npz"):
        assert refit(source_run, tmp_path / name).classes == ("high", "low")


def test_refit_replaces_steps_with_epochs():
    run = refit(fit(RECIPE, TABLE, target="grade", steps=4, validate_every=2), TABLE)
    assert (run.history.step.tolist(), run.recipe.validate_every) == ([5, 10, 15], None)


def test_refit_rejects_path():
    with pytest.raises(jd.UserError, match="refit expects a Run, got str"):
        refit("runs/a", TABLE)
