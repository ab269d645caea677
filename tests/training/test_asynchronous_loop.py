"""The accelerator's loop, with static trip counts and deferred validation, gives the results of the CPU's."""

import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxdigits as jd
from jaxdigits import backends
from jaxdigits.runs.epoch_log import EpochLog
from jaxdigits.training.step_runner import StepRunner, choose_trip_count

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(400, 5)).astype("f4")
# The validation labels are inverted, so the first epoch is the best.
DATA = jd.Dataset(FEATURES[:330], FEATURES[:330, 0] > 0, validation=(FEATURES[330:], FEATURES[330:, 0] < 0))
# An epoch is two loops of 16 steps and 5 single steps, and is not a whole pass. The last is shorter.
RECIPE = jd.Recipe(
    model=(jd.Dense(8), jd.BatchNorm(), jd.Dropout(0.2)),
    optimizer=jd.Optimizer("sgd", 0.05),
    batch_size=16,
    steps=107,
    validate_every=37,
)


def fit(is_accelerator=True, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "is_accelerator", lambda platform: is_accelerator)
        return jd.fit(RECIPE, DATA, **{"devices": 1, "platform": "cpu", "progress": False} | options)


def interrupt_at(step, **options):
    launch_steps = StepRunner.launch_steps

    def launch_and_interrupt(runner, until):
        launched = launch_steps(runner, min(until, step))
        if runner.step == step:
            signal.raise_signal(signal.SIGINT)
        return launched

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StepRunner, "launch_steps", launch_and_interrupt)
        fit(**options)


def assert_same_training(actual, expected):
    np.testing.assert_allclose(*(run.history.drop(columns="seconds") for run in (actual, expected)), rtol=1e-4)
    np.testing.assert_allclose(actual.validation.outputs, expected.validation.outputs, atol=1e-5)
    np.testing.assert_allclose(*(run.weights.params["Dense_0"]["kernel"] for run in (actual, expected)), atol=1e-5)


@pytest.fixture(scope="module")
def synchronous_run():
    run = fit(is_accelerator=False)
    assert run.best_epoch == 1 and run.history.step.tolist() == [37, 74, 107]
    return run


@pytest.mark.parametrize(("devices", "resident_mb"), [(1, "100"), (2, "0")], ids=["resident", "streamed and sharded"])
def test_asynchronous_loop_matches_synchronous_loop(synchronous_run, devices, resident_mb, monkeypatch):
    monkeypatch.setenv("JAXDIGITS_RESIDENT_MB", resident_mb)
    assert_same_training(fit(devices=devices), synchronous_run)


def test_asynchronous_loop_stops_early_like_synchronous_loop():
    assert fit(patience=1).steps == fit(is_accelerator=False, patience=1).steps == 74


def test_checkpoint_from_any_step_resumes_on_static_loop(synchronous_run, tmp_path):
    interrupt_at(5, is_accelerator=False, out=tmp_path)
    interrupt_at(37, out=tmp_path, resume=True)
    assert_same_training(fit(out=tmp_path, resume=True), synchronous_run)


def test_resumed_static_loop_is_bit_identical(tmp_path):
    interrupt_at(37 + 16, out=tmp_path, keep_best=False)
    assert jd.load(tmp_path).history.step.tolist() == [37]
    assert fit(out=tmp_path, resume=True, keep_best=False).weights_sha256 == fit(keep_best=False).weights_sha256


def test_next_epoch_is_enqueued_before_validation_is_read(monkeypatch):
    events, launch_steps, end_epoch = [], StepRunner.launch_steps, EpochLog.append_epoch
    monkeypatch.setattr(StepRunner, "launch_steps", lambda self, n: events.append(self.step) or launch_steps(self, n))
    monkeypatch.setattr(EpochLog, "append_epoch", lambda *a: events.append("end") or end_epoch(*a))
    fit()
    assert events.index(37) < events.index("end")


def test_asynchronous_loop_reports_divergence():
    with pytest.raises(jd.UserError, match="diverged"):
        fit(optimizer=jd.Optimizer("sgd", 1e30))


@settings(max_examples=200, derandomize=True, database=None)
@given(st.integers(1, 1024), st.integers(1, 5000), st.integers(1, 40))
def test_choose_trip_count_leaves_fewer_than_16_single_steps(max_trip_count, steps_per_epoch, epoch_count):
    trip_count = choose_trip_count(max_trip_count, [steps_per_epoch, steps_per_epoch * epoch_count])
    assert min(max_trip_count, 16) <= trip_count <= max_trip_count
    assert steps_per_epoch % trip_count < 16
