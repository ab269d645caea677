import jax
import numpy as np
import optax
import pytest

import jaxdigits as jd
from jaxdigits import Schedule
from jaxdigits.optim.schedules import build_schedule
from tests.support.reference_training import FEATURES, LABELS
from tests.support.training import fit

STEPS = np.arange(20)


def compute_cosine_decay(progress):
    return (1 + np.cos(np.pi * progress)) / 2


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Schedule("constant"), 1),
        (Schedule("plateau"), 1),
        (Schedule("exponential", decay=0.5), 0.5 ** (STEPS // 4)),
        (Schedule("linear"), 1 - STEPS / 20),
        (Schedule("linear", warmup_steps=4), np.where(STEPS < 4, (STEPS + 1) / 4, 1 - (STEPS - 4) / 16)),
        (
            Schedule("cosine", warmup_steps=4),
            np.where(STEPS < 4, (STEPS + 1) / 4, compute_cosine_decay(STEPS / 16 - 0.25)),
        ),
        (Schedule("constant", warmup_steps=5), np.minimum((STEPS + 1) / 5, 1)),
        (Schedule("cosine"), compute_cosine_decay(STEPS / 20)),
        (
            Schedule("one-cycle", warmup=0.25),
            np.where(STEPS < 5, 0.04 + 0.96 * STEPS / 5, compute_cosine_decay((STEPS - 5) / 15)),
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_schedule_matches_formula(schedule, expected):
    np.testing.assert_allclose(jax.jit(build_schedule(schedule, 20, 4))(STEPS), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["cosine", "one-cycle"])
def test_schedule_of_one_step_uses_full_learning_rate(name):
    assert float(jax.jit(build_schedule(Schedule(name), 1, 1))(0)) == 1


def test_optax_schedule_sets_learning_rate_and_is_verified_on_resume(tmp_path):
    def train(boundary, **options):
        schedule = optax.piecewise_constant_schedule(0.05, {boundary: 0.1})
        return fit("points-mlp", data, schedule=schedule, validate_every=1, out=tmp_path, resume=True, **options)

    data = jd.Dataset(FEATURES, LABELS)
    train(3, steps=2)
    with pytest.raises(jd.UserError, match="another schedule"):
        train(4, steps=5)
    run = train(3, steps=5)
    assert run.resumed_from_step == 2
    np.testing.assert_allclose(run.history.learning_rate, [0.05, 0.05, 0.05, 0.005, 0.005], rtol=1e-6)
    loaded = jd.load(tmp_path)
    assert loaded.recipe.to_dict() == run.recipe.to_dict()
    assert jd.refit(loaded, data, devices=1, progress=False).recipe.optimizer.learning_rate == pytest.approx(0.005)
