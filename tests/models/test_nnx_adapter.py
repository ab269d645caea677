"""NNX classes and factories as `model`."""

import re
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxdigits as jd
from jaxdigits.models.nnx_adapter import NnxModel
from jaxdigits.models.protocol import infer_variable_shapes
from jaxdigits.training.warm_start import require_same_architecture, transfer_weights
from tests.support.numerics import assert_trees_close
from tests.support.training import fit, init_kernel

FEATURES = np.random.default_rng(0).normal(size=(32, 3)).astype("f4")
LABELS = (FEATURES[:, 0] > 0).astype(int)
DATA = jd.Dataset(FEATURES, LABELS)
RECIPE = jd.Recipe(batch_size=16, epochs=2, validation=0, scaling="none", optimizer=jd.Optimizer("sgd", 0.1))
Linear = partial(nnx.Linear, kernel_init=init_kernel)


class Net(nnx.Module):
    def __init__(self, class_count=2, dropout_rate=0.3, activation=nnx.relu, *, rngs):
        self.hidden = nnx.List([Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.5, rngs=rngs)])
        self.dropout, self.activation = nnx.Dropout(dropout_rate, rngs=rngs), activation
        self.head = Linear(8, class_count, rngs=rngs)

    def __call__(self, x):
        x = self.dropout(self.activation(self.hidden[1](self.hidden[0](x))))
        self.sow("losses", "activity", 0.1 * x**2)
        return self.head(x)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fit(RECIPE, DATA, model=Net, out=tmp_path_factory.mktemp("nnx"))


def compute_reference_probabilities(run):
    module = Net(rngs=nnx.Rngs(0))
    for collection in run.weights.variables.values():
        nnx.update(module, nnx.restore_int_paths(collection))
    module.eval()
    return jax.nn.softmax(nnx.capture(module)(FEATURES))


def apply_training(model, variables, seed=0):
    return model.apply_training(variables, FEATURES, jax.random.key(seed), jd.Context(is_training=True))


def test_step_matches_stock_nnx_training():
    factory = partial(Net, dropout_rate=0)
    learner, module = jd.Learner(RECIPE.replace(model=factory), DATA), factory(rngs=nnx.Rngs(jax.random.key(7)))

    def compute_loss(module):
        logits, _ = nnx.capture(module, nnx.Intermediate)(FEATURES)
        activity = nnx.relu(nnx.clone(module.hidden[1])(module.hidden[0](FEATURES)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean() + 0.1 * (activity**2).mean()

    @nnx.jit
    def step_reference(module, optimizer):
        optimizer.update(module, nnx.grad(compute_loss)(module))

    step_reference(module, nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param))
    state, _ = jax.jit(lambda key: learner.step(learner.init(key), jd.Batch(FEATURES, LABELS)))(jax.random.key(7))
    actual = jax.tree.leaves((state.params, state.stats))
    assert_trees_close(actual, jax.tree.leaves(nnx.state(module, nnx.Param, nnx.BatchStat)), atol=1e-6)


class TrainArgument(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(3, 16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, train=False):
        return self.dropout(self.linear(x), deterministic=not train)


class TrainingAttribute(TrainArgument):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.training = False

    def __call__(self, x):
        return super().__call__(x, self.training)


class RngsArgument(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(3, 16, rngs=rngs), nnx.Dropout(0.5)

    def __call__(self, x, rngs, train=False):
        return self.dropout(self.linear(x), rngs=rngs, deterministic=not train)


class ScannedStack(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 16, rngs=rngs)
        self.stack = nnx.vmap(lambda rngs: nnx.Dropout(1 - 0.5**0.5, rngs=rngs))(rngs.split(2))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            self.linear(x), self.stack
        )


@pytest.mark.parametrize(
    "factory",
    [
        TrainArgument,
        TrainingAttribute,
        ScannedStack,
        pytest.param(lambda r: nnx.Sequential(RngsArgument(r), nnx.tanh), id="Sequential"),
    ],
)
def test_dropout_depends_on_key_and_applies_only_in_training(factory):
    model = NnxModel(factory, (3,))
    variables = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), infer_variable_shapes(model))
    apply = jax.jit(lambda seed: (apply_training(model, variables, seed).outputs, model.apply(variables, FEATURES)))
    (first, inference), (second, _) = (np.array(apply(seed)) == 0 for seed in (0, 1))
    assert 0.4 < first.mean() < 0.6 and 0.4 < (first == second).mean() < 0.6
    assert not inference.any()


def test_variables_store_shared_parameters_once_and_custom_state():
    class Tied(nnx.Module):
        def __init__(self, rngs):
            self.first = self.second = Linear(3, 3, use_bias=False, rngs=rngs)
            self.call_count, self.projection = nnx.Variable(0), init_kernel(rngs(), (3, 2))

        def __call__(self, x):
            self.call_count[...] += 1
            return self.second(self.first(x)) @ self.projection

    model = NnxModel(Tied, (3,))
    variables = jax.jit(model.init)(jax.random.key(0))
    assert jax.tree.map(np.shape, variables) == {
        "params": {"first": {"kernel": (3, 3)}},
        "state": {"call_count": (), "projection": (3, 2)},
    }
    assert jax.jit(partial(apply_training, model))(variables).model_state["state"]["call_count"] == 1


def test_factory_of_existing_instance_starts_from_its_weights():
    module = Net(rngs=nnx.Rngs(3))
    model = NnxModel(lambda rngs: module, (3,))
    variables = jax.jit(model.init)(jax.random.key(0))
    jax.eval_shape(model.apply, variables, FEATURES)
    np.testing.assert_array_equal(variables["params"]["head"]["kernel"], module.head.kernel[...])
    assert type(module.head) is nnx.Linear and not module.dropout.deterministic


def test_fit_gives_same_weights_on_two_devices(run):
    parallel = fit(RECIPE, DATA, model=Net, devices=2)
    assert parallel.environment["devices"] == 2
    assert_trees_close(parallel.weights, run.weights, atol=1e-5)


def test_step_gives_same_state_under_mapped_axis():
    learner = jd.Learner(RECIPE.replace(model=Net), DATA)

    @jax.jit
    def compute_states(key):
        step = partial(learner.step, learner.init(key))
        shards = jd.Batch(FEATURES.reshape(2, 16, 3), LABELS.reshape(2, 16))
        mapped, _ = jax.vmap(partial(step, axis_name="d"), axis_name="d")(shards)
        return jax.tree.map(lambda leaf: leaf[1], mapped), step(jd.Batch(FEATURES, LABELS))[0]

    assert_trees_close(*compute_states(jax.random.key(0)), atol=1e-6)


def test_loaded_run_predicts_as_stock_module_in_eval_mode(run):
    actual = jd.predict(jd.load(run.path, model=Net), FEATURES).probabilities
    np.testing.assert_allclose(actual, compute_reference_probabilities(run), atol=1e-6)


def test_load_rejects_changed_code(run):
    with pytest.raises(jd.UserError, match="code has changed"):
        jd.load(run.path, model=partial(Net, activation=nnx.tanh))


def test_resumed_run_equals_uninterrupted_run(run, tmp_path):
    fit(RECIPE, DATA, model=Net, epochs=1, out=tmp_path)
    assert fit(RECIPE, DATA, model=Net, out=tmp_path, resume=True).weights_sha256 == run.weights_sha256


def test_repeat_initializes_each_seed_separately(run):
    first, second = jd.repeat(RECIPE.replace(model=Net), DATA, seeds=2, devices=1, progress=False).runs
    assert_trees_close(first.weights, run.weights, atol=1e-6)
    assert abs(first.weights.params["head"]["kernel"] - second.weights.params["head"]["kernel"]).max() > 0.3


def test_warm_start_replaces_only_head_for_new_classes(run):
    data = jd.Dataset(FEATURES, np.arange(32) % 3)
    learner = jd.Learner(RECIPE.replace(model=partial(Net, 3)), data)
    require_same_architecture(run, learner)
    initial = run.weights._replace(params=infer_variable_shapes(learner.model)["params"])
    params = transfer_weights(run, initial, learner).params
    assert params["head"]["kernel"].shape == (8, 3)
    assert_trees_close(params["hidden"], run.weights.params["hidden"], atol=1e-6)


def test_summary_and_layer_outputs_list_layers_in_execution_order(run):
    rows = [(row.name, row.shape, row.parameters, row.flops) for row in jd.summary(run).rows[1:]]
    assert rows == [
        ("hidden/0", (8,), 32, 48),
        ("hidden/1", (8,), 16, 0),
        ("dropout", (8,), 0, 0),
        ("head", (2,), 18, 32),
    ]
    outputs = jd.layer_outputs(run, FEATURES)
    assert list(outputs) == [row[0] for row in rows]
    np.testing.assert_allclose(jax.nn.softmax(outputs["head"]), compute_reference_probabilities(run), atol=1e-6)


def test_export_matches_stock_module(run):
    session = pytest.importorskip("onnxruntime").InferenceSession(jd.export(run) / "model.onnx")
    np.testing.assert_allclose(session.run(None, {"x": FEATURES})[0], compute_reference_probabilities(run), atol=1e-5)


def test_half_precision_keeps_state_statistics_and_head_in_float32():
    model = NnxModel(Net, (3,), "float16")
    variables = jax.jit(model.init)(jax.random.key(0))
    program = str(jax.make_jaxpr(partial(apply_training, model))(variables))
    assert re.findall(r":(\w+)\[[\d,]+\] = dot_general", program) == ["f16", "f32"]
    variables["batch_stats"]["hidden"]["1"]["var"] = np.full(8, 1e6, "f4")  # infinite in float16
    outputs = jax.jit(model.compute_layer_outputs)(variables, 1e3 * FEATURES)
    assert outputs["hidden/1"].dtype == "float16"
    np.testing.assert_allclose(outputs["hidden/1"], outputs["hidden/0"].astype("f4") / 1e3, rtol=2e-3)


@pytest.mark.parametrize(
    ("make_settings", "message"),
    [
        (lambda: {"model": Net(rngs=nnx.Rngs(0))}, "initialized NNX module.* model=Net"),
        (lambda: {"model": (jd.Dense(3), Net(rngs=nnx.Rngs(0)))}, "whole model's class or factory"),
        (lambda: {"model": nnx.Linear}, r"model=lambda rngs: .*in_features"),
        (lambda: {"model": lambda rngs: nnx.Linear(5, 2, rngs=rngs)}, r"fails on examples of shape \(3,\)"),
        (lambda: {"model": lambda rngs: nn.Dense(2)}, "must return an nnx.Module"),
        (lambda: {"model": lambda rngs: nnx.bridge.ToNNX(nn.Dense(2), rngs)}, "Linen module itself"),
        (lambda: {"model": lambda rngs: nnx.Dropout(0.5, rngs=rngs)}, "no parameters"),
        (lambda: {"model": Net, "batch_size": 1}, "batch_size to 2"),
    ],
)
def test_fit_rejects_untrainable_model(make_settings, message):
    with pytest.raises(jd.UserError, match=message):
        fit(RECIPE, DATA, **make_settings())
