import jax
import numpy as np

from jaxdigits import Dense, Dropout, Network


def test_network_uses_flax_dropout_stream():
    module, x = Network((Dense(50, "tanh"), Dropout(0.5))), np.ones((4, 3), "f4")
    variables = jax.jit(module.init)(jax.random.key(0), x)
    train = jax.jit(lambda seed: module.apply(variables, x, train=True, rngs={"dropout": jax.random.key(seed)}))
    inference, first, second = jax.device_get((jax.jit(module.apply)(variables, x), train(0), train(1)))
    np.testing.assert_allclose(first, np.where(first == 0, 0, 2 * inference), rtol=1e-6)
    assert 0.3 < ((first == 0) != (second == 0)).mean() < 0.7
