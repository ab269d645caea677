"""A training loop in plain Flax and Optax, as the reference for `Learner.step`."""

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxdigits as jd
from tests.support.numerics import assert_trees_close

BATCH_INDICES = np.arange(48).reshape(4, 12)  # (steps, batch_size)
FEATURES = np.random.default_rng(0).normal(3, 2, (48, 5)).astype("f4")
LABELS = np.arange(48) % 3
RECIPE = jd.Recipe(validation=0, batch_size=12, optimizer=jd.Optimizer("sgd", 0.05))


class ReferenceMlp(nn.Module):
    """The equivalent of `model=[Dense(6, "sigmoid")]`."""

    output_dim: int = 3

    @nn.compact
    def __call__(self, x):
        x = nn.sigmoid(nn.Dense(6)(x))
        return nn.Dense(self.output_dim)(x)


def assert_steps_match_reference(
    learner, x, y, module, optimizer, loss_fn=optax.softmax_cross_entropy_with_integer_labels
):
    """Train both from the same parameters. Return the learner's state and `module`'s collections after each step."""
    axis = 0 if x.ndim == 2 else None
    normalized = ((x - x.mean(axis)) / x.std(axis)).astype("f4")

    @jax.jit
    def step_reference(params, opt_state, x, y):
        def compute_loss(params):
            outputs, collections = module.apply({"params": params}, x, mutable=["batch_stats"])
            return loss_fn(outputs, y).mean(), collections

        (loss, collections), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss, collections

    state = initial_state = jax.jit(learner.init)(jax.random.key(0))
    params, opt_state, step, history = state.params, jax.jit(optimizer.init)(state.params), jax.jit(learner.step), []
    for indices in BATCH_INDICES:
        state, metrics = step(state, jd.Batch(x[indices], y[indices]))
        params, opt_state, loss, collections = step_reference(params, opt_state, normalized[indices], y[indices])
        np.testing.assert_allclose(metrics["loss"], loss, rtol=1e-5)
        history.append((state, collections))
    assert_trees_close(state.params, params, rtol=5e-6, atol=5e-6)
    for initial, final in zip(jax.tree.leaves(initial_state.params), jax.tree.leaves(params), strict=True):
        assert abs(np.subtract(final, initial)).max() > 1e-4
    return history
