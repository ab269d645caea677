import jax
import numpy as np
import pytest

import jaxdigits as jd
from tests.support.training import fit

FEATURES = np.random.default_rng(0).normal(3, 2, (48, 5)).astype("f4")
LABELS = np.arange(48) % 3
DATA = jd.Dataset(FEATURES, LABELS)
RECIPE = jd.Recipe(model=(jd.Dense(8), jd.BatchNorm()), scaling="none", optimizer=jd.Optimizer("sgd", 0.02))


def test_batchnorm_running_stats_decay_by_momentum_after_warmup():
    module, x = jd.Network((jd.BatchNorm(momentum=0.5),)), np.float32([[0], [2]])
    variables = jax.jit(module.init)(jax.random.key(0), x)
    step = jax.jit(lambda variables, x: variables | module.apply(variables, x, train=True, mutable="batch_stats")[1])
    for batch in [x] * 50 + [3 * x]:
        variables = step(variables, batch)
    stats = variables["batch_stats"]["BatchNorm_0"]
    np.testing.assert_allclose([stats["mean"], stats["var"]], [[(1 + 3) / 2], [(1 + 9) / 2]], rtol=1e-6)


def test_batchnorm_inference_loss_matches_training_loss_after_twenty_steps():
    learner, batch = jd.Learner(RECIPE, DATA), jd.Batch(FEATURES * 10, LABELS)

    @jax.jit
    def train_and_predict(key):
        state, metrics = jax.lax.scan(lambda state, _: learner.step(state, batch), learner.init(key), length=20)
        return metrics["loss"], learner.predict(state, batch.x)

    losses, probabilities = jax.device_get(train_and_predict(jax.random.key(0)))
    np.testing.assert_allclose(-np.log(probabilities[range(48), LABELS]).mean(), losses[-1], rtol=0.02)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_batchnorm_rejects_batch_of_one_vector(precision):
    with pytest.raises(jd.UserError, match="batch_size to 2"):
        fit(RECIPE, DATA, batch_size=1, precision=precision)
