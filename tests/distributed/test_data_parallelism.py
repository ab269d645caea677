"""A seed and a batch size give the same training on any device count. With SGD, since Adam hides a wrong scale."""

from functools import cache, partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdigits as jd
from jaxdigits.distributed import devices
from jaxdigits.distributed.sharding import BatchSharding, make_mesh
from tests.support.numerics import assert_trees_close
from tests.support.training import fit

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(0, 256, (83, 8, 8, 1), np.uint8), RNG.integers(0, 3, 83)
# Each split's size is prime, so that every device count leaves a partial batch.
DATA = jd.Dataset(IMAGES[:59], LABELS[:59], validation=(IMAGES[59:70], LABELS[59:70]), test=(IMAGES[70:], LABELS[70:]))
BATCHES = jd.Batch(IMAGES[:32].reshape(2, 16, 8, 8, 1), LABELS[:32].reshape(2, 16))


class LinenCnn(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Conv(4, (3, 3))(x))
        x = nn.Dropout(0.3, deterministic=not train)(nn.relu(x))
        return nn.Dense(3)(x.reshape(len(x), -1))


BASE_RECIPE = jd.Recipe(
    optimizer=jd.Optimizer("sgd", 0.02, momentum=0.5),
    augment=jd.Augment(rotation_degrees=20, shift=0.1),
    batch_size=16,
    epochs=2,
    keep_best=False,
)
RECIPES = {
    "built-in": BASE_RECIPE.replace(model=(jd.Conv(8), jd.BatchNorm(), jd.Conv(4), jd.Pool(), jd.Dropout(0.3))),
    "linen": BASE_RECIPE.replace(model=LinenCnn()),
    "dense": BASE_RECIPE.replace(model=(jd.Dense(8), jd.BatchNorm(), jd.Dropout(0.3)), batch_size=12),
}

fit_on_cpu = partial(fit, data=DATA, platform="cpu")
assert_close = partial(assert_trees_close, rtol=1e-4, atol=2e-5)


@pytest.fixture(autouse=True)
def use_cpu():
    with jax.default_device("cpu"):
        yield


@cache
def fit_on_one_device(name, **settings):
    return fit_on_cpu(RECIPES[name], **settings)


def assert_same_training(actual, expected):
    assert_close(actual.weights, expected.weights)
    assert_close(*(run.history.drop(columns="seconds").to_numpy() for run in (actual, expected)))
    assert_close(actual.test.outputs, expected.test.outputs)


@pytest.mark.parametrize(("name", "device_count"), [("built-in", 2), ("built-in", 8), ("linen", 2), ("linen", 8)])
def test_fit_is_independent_of_device_count(name, device_count):
    run = fit_on_cpu(RECIPES[name], devices=device_count)
    assert (run.to_dict()["platform"], run.to_dict()["devices"]) == ("cpu", device_count)
    assert_same_training(run, fit_on_one_device(name))


def test_fit_uses_fewer_devices_for_indivisible_batch(caplog):
    run = fit_on_cpu(RECIPES["dense"], devices=8)
    assert run.environment["devices"] == 6
    assert "Using 6 of 8 devices" in caplog.text
    assert_same_training(run, fit_on_one_device("dense"))


@pytest.mark.parametrize("resident_mb", ["100", "0"], ids=["resident", "streaming"])
def test_fit_pads_indivisible_batch_on_automatic_cpu_devices(monkeypatch, resident_mb):
    expected = fit_on_one_device("built-in", batch_size=25)
    monkeypatch.setattr(devices._process, "chose_cpu_devices", True)
    monkeypatch.setenv("JAXDIGITS_RESIDENT_MB", resident_mb)
    run = fit_on_cpu(RECIPES["built-in"], batch_size=25, devices=None)
    assert run.environment["devices"] == 3
    assert_same_training(run, expected)


@pytest.mark.parametrize(("name", "batch_size"), [("built-in", 25), ("linen", 16)])
def test_mixing_is_independent_of_device_count(monkeypatch, name, batch_size):
    augment = jd.Augment(mixup=1, cutmix=1, crop_padding=1, custom=lambda key, x: x * jax.random.uniform(key))
    model = nn.Sequential([partial(lax.collapse, start_dimension=1), nn.Dense(3)]) if name == "linen" else [jd.Conv(2)]
    recipe = BASE_RECIPE.replace(model=model, augment=augment, batch_size=batch_size, epochs=1)
    monkeypatch.setattr(devices._process, "chose_cpu_devices", True)  # so that 25 is padded
    run = fit_on_cpu(recipe, devices=None if name == "built-in" else 4)
    assert run.environment["devices"] > 2
    assert_same_training(run, fit_on_cpu(recipe))


def test_example_weights_are_normalized_over_global_batch():
    learner = jd.Learner(RECIPES["dense"].replace(augment={"mixup": 1}), DATA, platform="cpu")
    state, batch = learner.init(jax.random.key(0)), jd.Batch(IMAGES[:16], LABELS[:16], np.arange(16) // 4 * 1.0)
    shards = jax.tree.map(lambda values: values.reshape(4, 4, *values.shape[1:]), batch)
    actual = jax.jit(jax.vmap(partial(learner.step, state, axis_name="data"), axis_name="data"))(shards)
    assert_close(index_tree(actual, 0), jax.jit(learner.step)(state, batch))


def test_all_gathered_dense_gradient_matches_one_device():
    recipe = BASE_RECIPE.replace(model=(jd.Dense(4096), jd.Dense(64)), augment=None, epochs=1)
    model = jd.Learner(recipe, DATA, platform="cpu").model
    assert model.find_preaveraged_layers(BatchSharding("data", remote_example_count=12)) == {"Dense_0", "Dense_1"}
    assert_same_training(fit_on_cpu(recipe, devices=4), fit_on_cpu(recipe))


def test_run_saved_on_four_devices_resumes_on_one(tmp_path):
    saved = fit_on_cpu(RECIPES["dense"], epochs=1, devices=4, out=tmp_path)
    assert jd.load(tmp_path).weights_sha256 == saved.weights_sha256
    resumed = fit_on_cpu(RECIPES["dense"], out=tmp_path, resume=True)
    assert (resumed.resumed_from_step, resumed.environment["devices"]) == (5, 1)
    assert_same_training(resumed, fit_on_one_device("dense"))


@cache
def run_reference_steps(name):
    """Return a learner, its initial state, and the state and metrics after jitted steps on `BATCHES`."""
    learner = jd.Learner(RECIPES[name], DATA, platform="cpu")
    state = initial_state = jax.jit(learner.init)(jax.random.key(1))
    step = jax.jit(learner.step)
    for x, y in zip(BATCHES.x, BATCHES.y, strict=True):
        state, metrics = step(state, jd.Batch(x, y))
    return learner, initial_state, (state, metrics)


def index_tree(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


@pytest.mark.parametrize("name", ["built-in", "linen"])
def test_step_under_pmap_matches_jit(name):
    learner, state, expected = run_reference_steps(name)
    step = jax.pmap(partial(learner.step, axis_name="data"), "data", devices=jax.devices("cpu")[:4])
    state = jax.tree.map(lambda leaf: np.stack([leaf] * 4), state)
    for x, y in zip(BATCHES.x, BATCHES.y, strict=True):
        state, metrics = step(state, jd.Batch(x.reshape(4, 4, 8, 8, 1), y.reshape(4, 4)))
    for device_index in range(4):
        assert_close(index_tree((state, metrics), device_index), expected)


@pytest.mark.parametrize("name", ["built-in", "linen"])
def test_step_under_checked_shard_map_matches_jit(name):
    learner, state, expected = run_reference_steps(name)
    mesh, in_specs = make_mesh(jax.devices("cpu")[:2]), (jax.P(), jax.P("data"))
    step = jax.shard_map(partial(learner.step, axis_name="data"), mesh=mesh, in_specs=in_specs, out_specs=jax.P())
    state, step = jax.device_put(state, jax.NamedSharding(mesh, jax.P())), jax.jit(step)
    for x, y in zip(BATCHES.x, BATCHES.y, strict=True):
        state, metrics = step(state, jd.Batch(x, y))
    assert_close((state, metrics), expected)


@pytest.mark.parametrize("name", ["built-in", "linen"])
def test_step_under_scan_and_vmap_matches_jit(name):
    learner, _, expected = run_reference_steps(name)

    def train_from_seed(seed):
        state, metrics = lax.scan(learner.step, learner.init(jax.random.key(seed)), BATCHES)
        return state, jax.tree.map(lambda values: values[-1], metrics)

    results = jax.jit(jax.vmap(train_from_seed))(jnp.arange(2))
    assert_close(index_tree(results, 1), expected)
    assert index_tree(results, 0)[1]["loss"] != pytest.approx(expected[1]["loss"])
