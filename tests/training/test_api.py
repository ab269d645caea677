import time

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxdigits as jd
from jaxdigits import BatchNorm, Conv, Dense, Dropout, Optimizer, Pool
from tests.support.training import fit

POINTS = np.random.default_rng(0).normal(size=(300, 2)).astype("f4")
QUADRANTS = (POINTS > 0) @ [1, 2]
QUADRANT_DATA = jd.Dataset(POINTS, QUADRANTS)
# The validation loss rises as the model learns the training examples.
MISLABELED_VALIDATION_DATA = jd.Dataset(POINTS, QUADRANTS, validation=(POINTS[:50], 3 - QUADRANTS[:50]))
MLP = jd.Recipe(model=(Dense(16),), optimizer=Optimizer(learning_rate=0.03), batch_size=30, epochs=15, validation=0.2)
CNN = MLP.replace(model=(Conv(4), Pool(), BatchNorm(), Dropout(0.1)), epochs=5)


@pytest.fixture(scope="module")
def bar_images():
    """Noisy images with a horizontal or a vertical bar at a random position."""
    rng = np.random.default_rng(0)
    images, labels = rng.integers(0, 100, (200, 8, 8)), np.arange(200) % 2
    for image, label in zip(images, labels, strict=True):
        (image.T if label else image)[rng.integers(2, 6)] = 255
    return jd.Dataset(images, np.array(["horizontal", "vertical"])[labels])


def test_fit_learns_multiclass_task():
    assert fit(MLP, QUADRANT_DATA).validation.accuracy > 0.9


def test_fit_records_history_for_each_epoch():
    history = fit(MLP, QUADRANT_DATA).history
    assert history["step"].tolist() == list(range(8, 121, 8))
    assert history["loss"].iloc[-1] < history["loss"].iloc[0] / 4


def test_fit_attributes_elapsed_time_to_phases():
    callback_times, start_time = [], time.perf_counter()

    def sleep_after_epoch(run):
        callback_times.append(time.perf_counter())
        time.sleep(0.1)

    seconds = fit(MLP, QUADRANT_DATA, epochs=2, callback=sleep_after_epoch).seconds
    end_time = time.perf_counter()
    assert seconds.keys() == {"load", "compile", "train", "evaluate", "total"}
    assert min(seconds.values()) > 0
    assert seconds["load"] + seconds["compile"] < callback_times[0] - start_time
    assert seconds["evaluate"] < end_time - callback_times[1] - 0.1
    assert 0.2 < seconds["train"] < seconds["total"] <= end_time - start_time


def test_fit_learns_binary_task_with_augmentation(bar_images):
    run = fit(CNN, bar_images, task="binary", augment={"shift": 0.1, "flip_horizontal": True})
    assert run.validation.accuracy > 0.9


def test_fit_learns_regression_in_target_units():
    run = fit(MLP, jd.Dataset(POINTS, 5e4 + 1e3 * abs(POINTS[:, 0])), task="regression")
    assert run.validation.mae < 60
    assert jd.predict(run, [[-1.0, 0.0]]).labels == pytest.approx([5.1e4], abs=150)


def test_fit_learns_in_bfloat16_with_float32_weights(bar_images):
    run = fit(CNN, bar_images, precision="bfloat16")
    assert run.validation.accuracy > 0.9
    assert {leaf.dtype.name for leaf in jax.tree.leaves(run.weights)} == {"float32"}


class CustomCnn(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.8)(nn.Conv(4, (3, 3))(x))).max((1, 2))
        return nn.Dense(2)(nn.Dropout(0.1, deterministic=not train)(x))


def test_fit_learns_with_custom_module_and_optimizer(bar_images):
    run = fit(CNN, bar_images, model=CustomCnn(), optimizer=optax.lion(0.03), epochs=8)
    assert run.validation.accuracy > 0.9
    assert "learning_rate" not in run.history


def test_fit_compiles_nothing_after_first_epoch(caplog):
    compilation_counts = []

    def count_compilations(run):
        compilation_counts.append(sum(message.startswith("Compiling") for message in caplog.messages))

    # No other test has this layer width, so the first epoch's programs are not cached in the process.
    recipe = MLP.replace(model=[Dense(23)], epochs=4, schedule={"name": "plateau", "patience": 1})
    with jax.log_compiles():
        run = fit(recipe, MISLABELED_VALIDATION_DATA, callback=count_compilations)
    count_compilations(run)
    assert run.history["learning_rate"].iloc[-1] < 0.02
    assert 0 < compilation_counts[0] == compilation_counts[-1]


def test_seed_determines_weights():
    first, repeated, other = (fit(MLP, QUADRANT_DATA, seed=seed).weights_sha256 for seed in (1, 1, 2))
    assert first == repeated != other


@pytest.mark.parametrize(("keep_best", "epoch"), [(True, 1), (False, 15)])
def test_kept_weights_reproduce_validation_loss_of_their_epoch(tmp_path, keep_best, epoch):
    run = fit(MLP, MISLABELED_VALIDATION_DATA, keep_best=keep_best, out=tmp_path)
    losses = run.history.set_index("epoch")["validation_loss"]
    assert run.best_epoch == losses.idxmin() == 1
    assert losses[15] > 2 * losses[1]
    evaluations = [
        run.validation,
        *(jd.evaluate(each, MISLABELED_VALIDATION_DATA) for each in (run, jd.load(tmp_path))),
    ]
    assert [evaluation.loss for evaluation in evaluations] == pytest.approx([losses[epoch]] * 3, rel=1e-5)


def test_plateau_reduces_learning_rate_until_early_stopping():
    schedule = {"name": "plateau", "patience": 2, "factor": 0.1}
    run = fit(MLP, MISLABELED_VALIDATION_DATA, schedule=schedule, patience=5)
    np.testing.assert_allclose(run.history["learning_rate"], [0.03, 0.03, 0.03, 0.003, 0.003, 0.0003], rtol=1e-5)


def test_validate_every_sets_epoch_length():
    assert fit(MLP, QUADRANT_DATA, steps=12, validate_every=5).history["step"].tolist() == [5, 10, 12]


def test_early_stopping_requires_validation_examples():
    with pytest.raises(jd.UserError, match="need validation examples"):
        fit(MLP, QUADRANT_DATA, patience=2, validation=0)


def test_fit_rejects_target_for_loaded_dataset():
    data = jd.load_data(pd.DataFrame({"x": POINTS[:, 0], "y": POINTS[:, 1], "price": POINTS.sum(1)}))
    with pytest.raises(jd.UserError, match="already loaded"):
        fit(MLP, data, target="price", task="regression")
