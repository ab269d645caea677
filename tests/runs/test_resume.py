"""Resuming and extending stored runs, and the changes that prevent it."""

import signal
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdigits as jd
from jaxdigits.training.step_runner import StepRunner
from tests.support.fault_injection import RECIPE, get_training_result, make_bar_dataset
from tests.support.training import fit

DATA = make_bar_dataset()
LINEAR = jd.Recipe(batch_size=16, epochs=2, validation=0.25)  # 5 steps per epoch


def start_or_resume(output_directory, recipe=LINEAR, data=DATA, **options):
    return fit(recipe, data, out=output_directory, **{"resume": True} | options)


@contextmanager
def interrupt_at_step(step):
    launch_steps = StepRunner.launch_steps

    def launch_steps_and_interrupt(runner, until):
        launched = launch_steps(runner, min(until, step))
        if runner.step == step:
            signal.raise_signal(signal.SIGINT)
        return launched

    with mock.patch.object(StepRunner, "launch_steps", launch_steps_and_interrupt), pytest.raises(KeyboardInterrupt):
        yield


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def assert_same_result(actual, expected):
    assert get_training_result(actual) == get_training_result(expected)
    assert actual.validation.loss == expected.validation.loss


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return start_or_resume(tmp_path_factory.mktemp("finished"))


def test_resume_after_interrupts_matches_uninterrupted_run(tmp_path):
    recipe = RECIPE.replace(
        {"optimizer.learning_rate": 0.3, "schedule": jd.Schedule("plateau", patience=1)}, keep_best=True, patience=3
    )
    expected = fit(recipe, DATA)
    assert expected.history.learning_rate.iloc[-1] < 0.1 and len(expected.history) == expected.best_epoch + 3
    for step in (3, 10, expected.steps - 7, expected.steps):  # within epochs and at their ends
        with interrupt_at_step(step):
            start_or_resume(tmp_path, recipe)
    resumed = start_or_resume(tmp_path, recipe)
    assert resumed.resumed_from_step == expected.steps
    assert_same_result(resumed, expected)


def test_load_warns_about_unfinished_run(tmp_path, caplog):
    with interrupt_at_step(3):
        start_or_resume(tmp_path)
    assert jd.load(tmp_path).steps == 3
    assert "is unfinished, at step 3" in caplog.text


def test_resume_extends_run_on_other_device_count(tmp_path):
    recipe = LINEAR.replace(schedule="exponential")
    start_or_resume(tmp_path, recipe, devices=4, platform="cpu")
    extended = start_or_resume(tmp_path, recipe, epochs=4)
    assert (extended.resumed_from_step, jd.load(tmp_path).recipe.epochs) == (10, 4)
    np.testing.assert_allclose(extended.history.loss, fit(recipe, DATA, epochs=4).history.loss, rtol=1e-4)


def test_extended_run_matches_uninterrupted_run(tmp_path):
    start_or_resume(tmp_path)
    assert_same_result(start_or_resume(tmp_path, epochs=4), fit(LINEAR, DATA, epochs=4))


def test_resume_returns_finished_run_without_compiling_or_writing(finished_run):
    modification_times = get_modification_times(finished_run.path)
    with mock.patch.object(StepRunner, "__init__", side_effect=AssertionError):
        resumed = start_or_resume(finished_run.path)
    assert_same_result(resumed, finished_run)
    assert resumed.resumed_from_step == 10
    assert get_modification_times(finished_run.path) == modification_times


def test_resume_evaluates_new_test_split_of_finished_run(tmp_path):
    first = start_or_resume(tmp_path, test=make_bar_dataset(30, seed=1))
    second = start_or_resume(tmp_path, test=make_bar_dataset(18, seed=2))
    assert_same_result(second, first)
    assert second.test.examples == jd.load(tmp_path).test.examples == start_or_resume(tmp_path).test.examples == 18


def test_resume_uses_stored_recipe_after_named_recipe_changes(tmp_path, monkeypatch):
    expected = fit("mnist-linear", DATA, epochs=4, seed=3)
    start_or_resume(tmp_path, "mnist-linear", epochs=2, seed=3)
    changed = replace(jd.RECIPES["mnist-linear"], batch_size=4, validation=0.4, optimizer=jd.Optimizer("sgd"))
    monkeypatch.setitem(jd.RECIPES, "mnist-linear", changed.with_explicit_settings(()))

    assert_same_result(start_or_resume(tmp_path, "mnist-linear", epochs=4, seed=3), expected)
    with pytest.raises(jd.UserError, match="seed was 3, now 0"):
        start_or_resume(tmp_path, "mnist-linear", epochs=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1, "batch_size": 8}, "another recipe: batch_size was 16, now 8; seed was 0, now 1"),
        ({"steps": 20}, "another recipe: steps was null, now 20"),
        ({"data": make_bar_dataset(seed=1)}, "other data: train.fingerprint was"),
        ({"epochs": 1}, "shorten .* already at step 10"),
        ({"resume": False}, "already holds a run"),
        ({"overwrite": True}, "one of resume and overwrite"),
    ],
)
def test_resume_rejects_change_without_writing(finished_run, change, message):
    modification_times = get_modification_times(finished_run.path)
    with pytest.raises(jd.UserError, match=message):
        start_or_resume(finished_run.path, **change)
    assert get_modification_times(finished_run.path) == modification_times


def test_resume_rejects_switch_from_steps_to_epochs(tmp_path):
    recipe = LINEAR.replace(steps=10, validate_every=5)
    start_or_resume(tmp_path, recipe)
    with pytest.raises(jd.UserError, match=r"another recipe: .*steps was 10, now null"):
        start_or_resume(tmp_path, recipe, epochs=3)


def test_resume_rejects_new_length_with_cosine_schedule(tmp_path):
    start_or_resume(tmp_path, schedule="cosine")
    with pytest.raises(jd.UserError, match=r"epochs was 2, now 3.*cosine.*--init"):
        start_or_resume(tmp_path, schedule="cosine", epochs=3)


def test_resume_requires_same_source_run(tmp_path, finished_run):
    run = start_or_resume(tmp_path, init=finished_run)
    assert run.history.loss[0] < finished_run.history.loss[1]
    assert_same_result(start_or_resume(tmp_path, init=finished_run.path), run)
    for directory, source_run in ((tmp_path, run), (tmp_path, None), (finished_run.path, run)):
        with pytest.raises(jd.UserError, match="another `init`"):
            start_or_resume(directory, init=source_run)


class CustomMlp(nn.Module):
    width: int = 4
    slope: float = 0.1

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train)(nn.Dense(self.width)(x.reshape(len(x), -1)))
        return nn.Dense(3)(nn.Dropout(0.2)(nn.leaky_relu(x, self.slope), not train))


def build_noisy_adam(learning_rate):
    """Return a transformation whose state has a typed key, bfloat16 arrays and a schedule's counter."""

    def update(updates, key, params=None):
        key, subkey = jax.random.split(key)
        return jax.tree.map(lambda leaf: leaf * jax.random.uniform(subkey), updates), key

    noise = optax.GradientTransformation(lambda params: jax.random.key(1), update)
    return optax.chain(optax.adam(optax.linear_schedule(learning_rate, 0, 50), mu_dtype=jnp.bfloat16), noise)


CUSTOM = LINEAR.replace(model=CustomMlp(), optimizer=build_noisy_adam(0.01), schedule="exponential")


@pytest.fixture(scope="module")
def resumed_custom_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("custom")
    with interrupt_at_step(7):
        start_or_resume(directory, CUSTOM)
    return start_or_resume(directory, CUSTOM)


def test_resume_with_custom_code_matches_uninterrupted_run(resumed_custom_run):
    assert resumed_custom_run.resumed_from_step == 7
    assert_same_result(resumed_custom_run, fit(CUSTOM, DATA))


def test_resume_accepts_equivalent_custom_objects(resumed_custom_run):
    resumed = start_or_resume(resumed_custom_run.path, CUSTOM, model=CustomMlp(), optimizer=build_noisy_adam(0.01))
    assert_same_result(resumed, resumed_custom_run)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"optimizer": build_noisy_adam(0.02)}, "another optimizer"), ({"model": CustomMlp(slope=0.2)}, r"slope = 0\.2")],
)
def test_resume_rejects_changed_custom_object(resumed_custom_run, change, message):
    with pytest.raises(jd.UserError, match=message):
        start_or_resume(resumed_custom_run.path, CUSTOM, epochs=3, **change)


def test_load_restores_run_with_custom_code(resumed_custom_run):
    loaded = jd.load(resumed_custom_run.path, model=CustomMlp())
    assert_same_result(loaded, resumed_custom_run)
    assert loaded.recipe.to_dict() == CUSTOM.to_dict()


def test_refit_of_loaded_run_requires_custom_optimizer(resumed_custom_run):
    with pytest.raises(jd.UserError, match=r"replace\(optimizer="):
        jd.refit(jd.load(resumed_custom_run.path, model=CustomMlp()), DATA)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, "a custom module, CustomMlp"),
        (CustomMlp(5), r"was float32 \(4,\), and now is float32 \(5,\)"),
        (CustomMlp(slope=0.2), "model's code has changed"),
    ],
)
def test_load_rejects_missing_or_changed_module(resumed_custom_run, model, message):
    with pytest.raises(jd.UserError, match=message):
        jd.load(resumed_custom_run.path, model=model)
