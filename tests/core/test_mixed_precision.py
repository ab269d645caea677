import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdigits as jd
from jaxdigits.optim.loss_scaling import with_loss_scaling

IMAGES = np.random.default_rng(0).integers(256, size=(32, 6, 6, 1), dtype="u1")
LABELS = np.arange(32) % 3
DATA = jd.Dataset(IMAGES, LABELS)


class Stock(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(4, (3, 3))(x)))
        x = nn.relu(nn.Dense(8)(x.reshape(len(x), -1)))
        return nn.Dense(3)(x)


MODELS = {"built-in": (jd.Conv(4), jd.BatchNorm(), jd.Pool(), jd.Dense(8)), "custom": Stock()}


def build_learner(model, precision, **settings):
    recipe = jd.Recipe(model=model, precision=precision, validation=0, optimizer=jd.Optimizer("sgd", 1.0))
    return jd.Learner(recipe.replace(settings), DATA, lowering="native")


def compute_update(learner):
    state = jax.jit(learner.init)(jax.random.key(0))
    for _ in range(3):  # the loss scale may have to fall first
        updated, _ = jax.jit(learner.step)(state, jd.Batch(IMAGES, LABELS))
        update = jax.flatten_util.ravel_pytree(jax.tree.map(jnp.subtract, updated.params, state.params))[0]
        if update.any():
            break
        state = updated
    return update


@pytest.mark.parametrize(("precision", "short_name"), [("bfloat16", "bf16"), ("float16", "f16")])
@pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))
def test_only_hidden_layers_use_half_precision(model, precision, short_name):
    learner = build_learner(model, precision)
    state = jax.eval_shape(learner.init, jax.random.key(0))
    updated, metrics = jax.eval_shape(learner.step, state, jd.Batch(IMAGES, LABELS))
    assert {leaf.dtype.name for leaf in jax.tree.leaves((updated.params, updated.stats, metrics))} == {"float32"}
    program = str(jax.make_jaxpr(learner.outputs)(state, IMAGES))
    assert re.findall(r":(\w+)\[[\d,]+\] = (?:conv_general|dot_general)", program) == [short_name, short_name, "f32"]


@pytest.mark.parametrize("model", MODELS.values(), ids=list(MODELS))
def test_loss_scaling_preserves_gradients_that_would_underflow(model):
    def compute_tiny_loss(logits, y):
        return 1e-6 * optax.softmax_cross_entropy_with_integer_labels(logits, y)

    settings = {"loss": compute_tiny_loss, "optimizer.learning_rate": 1e5}
    actual, expected = (compute_update(build_learner(model, each, **settings)) for each in ("float16", "float32"))
    assert jnp.linalg.norm(actual - expected) < 0.05 * jnp.linalg.norm(expected)


def test_loss_scaling_skips_overflow_and_adapts_scale():
    optimizer, params = with_loss_scaling(optax.with_extra_args_support(optax.adam(0.1))), jnp.ones(2)
    initial = optimizer.init(params)
    updates, state = optimizer.update(jnp.array([1, jnp.inf]), initial)
    assert (updates.tolist(), state.scale, state.inner_state[0].count) == ([0, 0], initial.scale / 2, 0)

    updates, grown = optimizer.update(params, state._replace(finite_step_count=1999))
    assert grown.scale == initial.scale and updates.all()
    assert jnp.isnan(optimizer.update(params * jnp.nan, state._replace(scale=1.0))[0]).all()


def test_float16_run_resumes_with_its_loss_scale(tmp_path):
    options = {"model": (jd.Dense(8),), "precision": "float16", "batch_size": 8, "devices": 1, "progress": False}
    jd.fit(jd.Recipe(), DATA, epochs=1, out=tmp_path, **options)
    resumed = jd.fit(jd.Recipe(), DATA, epochs=2, out=tmp_path, resume=True, **options)
    assert resumed.weights_sha256 == jd.fit(jd.Recipe(), DATA, epochs=2, **options).weights_sha256
    assert resumed.environment["precision"] == "float16"


def test_auto_precision_is_float32_on_unverified_device():
    learner = jd.Learner(jd.Recipe(model=MODELS["built-in"], precision="auto"), DATA, platform="cpu")
    assert (learner.recipe.compute_dtype, learner.lowering) == ("float32", "tuned")
