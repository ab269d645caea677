import jax
import numpy as np
import optax

import jaxdigits as jd
from tests.support.numerics import assert_trees_close
from tests.support.reference_training import BATCH_INDICES, FEATURES, LABELS, RECIPE


def run_steps(recipe):
    """Return the learner and its state after each step."""
    learner = jd.Learner(recipe, jd.Dataset(FEATURES, LABELS))
    states, step = [jax.jit(learner.init)(jax.random.key(0))], jax.jit(learner.step)
    for indices in BATCH_INDICES:
        states.append(step(states[-1], jd.Batch(FEATURES[indices], LABELS[indices]))[0])
    return learner, states[1:]


def test_ema_of_one_half_predicts_with_linearly_weighted_mean():
    learner, states = run_steps(RECIPE.replace(model=(jd.Dense(4), jd.BatchNorm()), averaging=0.5))
    params, stats = jax.tree.map(
        lambda *leaves: np.average(leaves, axis=0, weights=range(1, len(states) + 1)),
        *((state.params, state.stats) for state in states),
    )
    assert_trees_close(states[-1].weights[:2], (params, stats), rtol=1e-6, atol=1e-6)
    expected_state, predict = states[-1]._replace(params=params, stats=stats, average=None), jax.jit(learner.predict)
    np.testing.assert_allclose(predict(states[-1], FEATURES), predict(expected_state, FEATURES), atol=1e-6)


def test_schedule_free_optimizer_predicts_with_evaluation_params():
    _, (*_, state) = run_steps(RECIPE.replace(optimizer=optax.contrib.schedule_free_sgd(0.5)))
    expected = optax.contrib.schedule_free_eval_params(state.optimizer, state.params)
    assert_trees_close(state.weights.params, expected, rtol=1e-6)
    assert abs(expected["Dense_0"]["kernel"] - state.params["Dense_0"]["kernel"]).max() > 1e-3
