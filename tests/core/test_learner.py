from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxdigits as jd
from jaxdigits import BatchNorm, Conv, Dense, Flatten, Pool
from jaxdigits.preprocessing.normalization import Affine, Scaling
from tests.support.numerics import assert_trees_close
from tests.support.reference_training import (
    BATCH_INDICES,
    FEATURES,
    LABELS,
    RECIPE,
    ReferenceMlp,
    assert_steps_match_reference,
)

IMAGES = np.random.default_rng(0).integers(0, 256, (len(LABELS), 11, 10, 1), dtype="u1")
DATA = jd.Dataset(FEATURES, LABELS)
CNN = (Conv(8), BatchNorm(), Conv(6, padding="same"), Pool(), Flatten(), BatchNorm(), Dense(7, "tanh"))


class ReferenceCnn(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        # After one step, jd.BatchNorm's running statistics are that batch's, as are Flax's with momentum=0.
        x = nn.BatchNorm(not train, momentum=0, epsilon=1e-3)(nn.relu(nn.Conv(8, (3, 3), padding="VALID")(x)))
        x = nn.max_pool(nn.relu(nn.Conv(6, (3, 3))(x)), (2, 2), (2, 2))
        x = nn.BatchNorm(not train, momentum=0, epsilon=1e-3)(x.reshape(len(x), -1))
        x = nn.tanh(nn.Dense(7)(x))
        return nn.Dense(3)(x)


def get_running_stats(state):
    return {name: {"mean": stats["mean"], "var": stats["var"]} for name, stats in state.stats["batch_stats"].items()}


@pytest.mark.parametrize("backend", ["tuned", "native"])
def test_cnn_with_batchnorm_matches_flax(backend):
    learner = jd.Learner(RECIPE.replace(model=CNN), jd.Dataset(IMAGES, LABELS), lowering=backend)
    history = assert_steps_match_reference(learner, IMAGES, LABELS, ReferenceCnn(), optax.sgd(0.05))
    (first_state, first_collections), *_, (state, _) = history
    assert_trees_close(get_running_stats(first_state), first_collections["batch_stats"], rtol=1e-5, atol=1e-5)

    predict_reference = jax.jit(lambda variables, x: nn.softmax(ReferenceCnn().apply(variables, x, train=False)))
    variables = {"params": state.params, "batch_stats": get_running_stats(state)}
    expected = predict_reference(variables, (IMAGES - IMAGES.mean()) / IMAGES.std())
    assert_trees_close(jax.jit(learner.predict)(state, IMAGES), expected, rtol=1e-5, atol=1e-5)


def test_step_applies_schedule_to_custom_module():
    learner = jd.Learner(RECIPE.replace(model=ReferenceMlp(), schedule="cosine", epochs=1), DATA)
    optimizer = optax.sgd(optax.cosine_decay_schedule(0.05, len(BATCH_INDICES)))
    assert_steps_match_reference(learner, FEATURES, LABELS, ReferenceMlp(), optimizer)


def test_learner_accepts_recipe_name_and_scaling():
    scaling = Scaling(Affine(np.float32(1), np.float32(2)))
    assert jd.Learner("mnist-mlp", jd.Dataset(IMAGES, LABELS), scaling=scaling).scaling == scaling


@pytest.fixture(scope="module")
def learner():
    return jd.Learner(RECIPE, DATA)


@pytest.fixture(scope="module")
def state(learner):
    return jax.jit(learner.init)(jax.random.key(0))


def test_step_trains_several_seeds_under_vmap(learner, state):
    batch, keys = jd.Batch(FEATURES, LABELS), jax.vmap(jax.random.key)(np.arange(2))
    losses = np.asarray(jax.jit(jax.vmap(lambda key: learner.step(learner.init(key), batch)[1]["loss"]))(keys))
    np.testing.assert_allclose(losses[0], jax.jit(learner.step)(state, batch)[1]["loss"], rtol=1e-6)
    assert losses[0] != losses[1]


@pytest.mark.parametrize("label", [3, -1])
def test_step_rejects_label_out_of_range(learner, state, label):
    with pytest.raises(jd.UserError, match=f"{label} is out of range: use 0 to 2"):
        learner.step(state, jd.Batch(FEATURES, np.r_[LABELS[:-1], label]))


@pytest.mark.parametrize("label", [3, -1])
def test_jitted_step_returns_nan_loss_for_label_out_of_range(learner, state, label):
    assert np.isnan(jax.jit(learner.step)(state, jd.Batch(FEATURES, np.r_[LABELS[:-1], label]))[1]["loss"])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (jd.Batch(FEATURES[:, :4], LABELS), r"\(4,\).*\(5,\)"),
        (jd.Batch(FEATURES, np.eye(4)[LABELS]), "one value for each"),
    ],
)
def test_step_rejects_wrong_batch_shape(learner, state, batch, message):
    with pytest.raises(jd.UserError, match=message):
        learner.step(state, batch)


def test_step_rejects_module_with_wrong_output_dim():
    learner = jd.Learner(replace(RECIPE, model=ReferenceMlp(10)), DATA)
    with pytest.raises(jd.UserError, match=r"\(10,\).*needs 3"):
        jax.eval_shape(lambda: learner.step(learner.init(jax.random.key(0)), jd.Batch(FEATURES, LABELS)))
