"""The conventions of Flax modules that `LinenModel` supports, and those that it rejects."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdigits as jd
from jaxdigits.models.linen_adapter import LinenModel
from jaxdigits.models.protocol import find_output_layer, infer_layer_shapes
from tests.support.numerics import assert_trees_close
from tests.support.training import fit

FEATURES = np.random.default_rng(0).normal(size=(32, 3)).astype("f4")
LABELS = (FEATURES[:, 0] > 0).astype(int)
DATA = jd.Dataset(FEATURES, LABELS)


def apply_dense_dropout(x, train):
    return nn.Dropout(0.5, deterministic=not train)(nn.Dense(16)(x))


class IsTrainingKeyword(nn.Module):
    @nn.compact
    def __call__(self, x, *, is_training):
        return apply_dense_dropout(x, is_training)


class DeterministicArgument(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic=True):
        return apply_dense_dropout(x, not deterministic)


class TrainField(nn.Module):
    train: bool = True

    @nn.compact
    def __call__(self, x):
        return apply_dense_dropout(x, self.train)


class CustomCollections(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        self.sow("records", "inputs", x)
        return nn.Dropout(0.5, deterministic=not train, rng_collection="noise")(nn.Dense(16)(x))


def apply_training(model, variables):
    context = jd.Context(is_training=True, seeds=jnp.zeros(len(FEATURES), jnp.uint32))
    return model.apply_training(variables, FEATURES, jax.random.key(0), context)


@pytest.mark.parametrize("module_class", [IsTrainingKeyword, DeterministicArgument, TrainField, CustomCollections])
def test_linen_model_applies_dropout_only_in_training(module_class):
    model = LinenModel(module_class(), (3,))
    variables = model.init(jax.random.key(0))
    assert 0.4 < (apply_training(model, variables).outputs == 0).mean() < 0.6
    assert model.apply(variables, FEATURES).all()


def test_linen_model_excludes_sown_values_from_state():
    model = LinenModel(CustomCollections(), (3,))
    variables = model.init(jax.random.key(0))
    assert (list(variables), apply_training(model, variables).model_state) == (["params"], {})


def test_sown_loss_is_added_to_objective():
    class Penalized(nn.Module):
        @nn.compact
        def __call__(self, x):
            logits = nn.Dense(2)(x)
            self.sow("losses", "magnitude", 3 * logits**2)
            return logits

    def compute_loss(params):
        logits = Penalized().apply({"params": params}, FEATURES)
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean() + 3 * (logits**2).mean()

    learner = jd.Learner(jd.Recipe(model=Penalized(), optimizer=optax.sgd(1.0), scaling="none"), DATA)
    state = jax.jit(learner.init)(jax.random.key(0))
    expected = jax.tree.map(np.subtract, state.params, jax.jit(jax.grad(compute_loss))(state.params))
    assert_trees_close(jax.jit(learner.step)(state, jd.Batch(FEATURES, LABELS))[0].params, expected, atol=1e-5)


def test_layer_outputs_omit_layers_inside_transformation():
    class Rematerialized(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.remat(nn.Dense)(2, name="head")(nn.Dense(4)(x))

    model = LinenModel(Rematerialized(), (3,))
    outputs = jax.jit(lambda key: model.compute_layer_outputs(model.init(key), FEATURES))(jax.random.key(0))
    assert (outputs["Dense_0"].shape, outputs["head"]) == ((32, 4), None)
    assert (infer_layer_shapes(model), find_output_layer(model)) == ({"Dense_0": (4,)}, ("head",))


class NnxNetwork(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        return self.linear(x)


class TupleNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(x), x


class NormalizedNetwork(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2)(nn.BatchNorm(not train)(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": nnx.bridge.to_linen(NnxNetwork)}, "Pass the NNX class itself"),
        ({"model": nn.Sequential([nnx.bridge.to_linen(NnxNetwork)])}, "Pass the NNX class itself"),
        ({"model": nn.Sequential([nn.relu])}, "Sequential has no parameters"),
        ({"model": TupleNetwork()}, "loss ignores `auxiliary`"),
        ({"model": NormalizedNetwork(), "batch_size": 1}, "batch_size to 2"),
    ],
)
def test_fit_rejects_untrainable_module(settings, message):
    with pytest.raises(jd.UserError, match=message):
        fit(jd.Recipe(), DATA, **settings)
