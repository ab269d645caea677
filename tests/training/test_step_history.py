"""`log_steps` and `Run.step_history`."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import jaxdigits as jd
from jaxdigits import backends
from tests.support.training import fit

POINTS = np.random.default_rng(0).normal(size=(40, 3)).astype("f4")
DATA = jd.Dataset(POINTS, POINTS[:, 0] > 0)
RECIPE = jd.Recipe(optimizer=jd.Optimizer("sgd", 0.5), batch_size=8, steps=11, keep_best=False, log_steps=True)


@pytest.fixture(scope="module")
def run():
    return fit(RECIPE, DATA)


def test_steps_average_to_history_and_do_not_change_training(run):
    plain = fit(RECIPE, DATA, log_steps=False)
    assert plain.step_history.empty and list(plain.history) == list(run.history)
    assert list(run.step_history.index) == list(range(1, 12))
    means = run.step_history.groupby(np.arange(11) // 5).mean()
    np.testing.assert_allclose(means[["loss", "accuracy"]], plain.history[["loss", "accuracy"]], rtol=1e-5)


def test_gradient_norm_is_length_of_sgd_update(run):
    update = jax.tree.map(np.subtract, run.weights.params, fit(RECIPE, DATA, steps=10).weights.params)
    assert run.step_history.gradient_norm[11] == pytest.approx(float(optax.tree.norm(update)) / 0.5, rel=1e-4)


def test_step_history_survives_resume_and_load(run, tmp_path):
    fit(RECIPE, DATA, steps=7, out=tmp_path)
    fit(RECIPE, DATA, out=tmp_path, resume=True)
    pd.testing.assert_frame_equal(jd.load(tmp_path).step_history, run.step_history)


def test_asynchronous_loop_records_same_steps(run, monkeypatch):
    monkeypatch.setattr(backends, "is_accelerator", lambda platform: True)
    pd.testing.assert_frame_equal(fit(RECIPE, DATA).step_history, run.step_history, rtol=1e-4)
