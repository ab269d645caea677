import jax
import numpy as np
import optax
import pytest

import jaxdigits as jd
from jaxdigits import Optimizer
from jaxdigits.optim.optimizers import build_optimizer
from tests.support.numerics import assert_trees_close
from tests.support.reference_training import FEATURES, LABELS, RECIPE, ReferenceMlp, assert_steps_match_reference
from tests.support.training import fit


def mask_kernels(params):
    return {name: {"kernel": True, "bias": False} for name in params}


OPTIMIZERS = {
    "adam": (Optimizer("adam", 0.01, betas=(0.7, 0.9)), optax.adam(0.01, 0.7, 0.9, eps=1e-7)),
    "adamw": (
        Optimizer("adamw", 0.01, weight_decay=0.5),
        optax.adamw(0.01, eps=1e-7, weight_decay=0.5, mask=mask_kernels),
    ),
    "rmsprop": (Optimizer("rmsprop", 0.01), optax.rmsprop(0.01, 0.9, eps=1e-7)),
    "adadelta": (Optimizer("adadelta", 1.0), optax.adadelta(1.0, 0.95, eps=1e-7)),
    "sgd": (
        Optimizer("sgd", 0.1, momentum=0.9, weight_decay=0.1),
        optax.chain(optax.add_decayed_weights(0.1, mask_kernels), optax.sgd(0.1, 0.9)),
    ),
    "nesterov sgd": (Optimizer("sgd", 0.1, momentum=0.9, nesterov=True), optax.sgd(0.1, 0.9, nesterov=True)),
    "nesterov adam": (Optimizer("adam", 0.01, nesterov=True), optax.nadam(0.01, eps=1e-7)),
    "clipping": (
        Optimizer("sgd", 1.0, max_gradient_norm=0.01),
        optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0)),
    ),
    "groups": (
        Optimizer("sgd", 0.1, rate_multipliers={"*/bias": 2, "Dense_1/*": 0.25}),
        optax.partition(
            {rate: optax.sgd(rate) for rate in (0.1, 0.2, 0.025, 0.05)},
            {"Dense_0": {"kernel": 0.1, "bias": 0.2}, "Dense_1": {"kernel": 0.025, "bias": 0.05}},
        ),
    ),
    "custom": (optax.lion(0.01), optax.lion(0.01)),
}


@pytest.mark.parametrize(("optimizer", "reference"), OPTIMIZERS.values(), ids=list(OPTIMIZERS))
def test_optimizer_steps_match_optax(optimizer, reference):
    recipe = RECIPE.replace(model=[jd.Dense(6, "sigmoid")], optimizer=optimizer)
    learner = jd.Learner(recipe, jd.Dataset(FEATURES, LABELS))
    assert_steps_match_reference(learner, FEATURES, LABELS, ReferenceMlp(), reference)


def test_accumulated_steps_equal_one_large_batch():
    def train(optimizer, batch_size):
        learner = jd.Learner(RECIPE.replace(optimizer=optimizer), jd.Dataset(FEATURES, LABELS))
        state, step = learner.init(jax.random.key(0)), jax.jit(learner.step)
        for indices in np.arange(12).reshape(-1, batch_size):
            state, _ = step(state, jd.Batch(FEATURES[indices], LABELS[indices]))
        return state.params

    options = {"learning_rate": 0.1, "weight_decay": 0.5, "max_gradient_norm": 0.1}
    accumulated = train(Optimizer("adamw", accumulation_steps=3, **options), batch_size=2)
    assert_trees_close(accumulated, train(Optimizer("adamw", **options), batch_size=6), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": {"rate_multipliers": {"dense_0/*": 2}}}, "matches no parameter.*'Dense_0/kernel'"),
        ({"optimizer": Optimizer("sgd", nesterov=True)}, "nesterov has no effect without optimizer.momentum"),
        ({"optimizer": Optimizer("adadelta", nesterov=True)}, "nesterov has no effect with optimizer=adadelta"),
        ({"optimizer": Optimizer(learning_rate=0.5), "schedule": optax.constant_schedule(1)}, "rate has no effect"),
        ({"optimizer": optax.sgd(1), "schedule": optax.constant_schedule(1)}, "Pass the schedule to it"),
        ({"schedule": "custom"}, "needs schedule.function"),
    ],
)
def test_fit_rejects_ineffective_option(settings, message):
    with pytest.raises(jd.UserError, match=message):
        fit(RECIPE, jd.Dataset(FEATURES, LABELS), **settings)


@pytest.mark.parametrize(
    ("name", "learning_rate", "weight_decay"),
    [("sgd", 0.01, 0), ("adadelta", 1.0, 0), ("rmsprop", 0.001, 0), ("adamw", 0.001, 0.004)],
)
def test_optimizer_defaults_depend_on_name(name, learning_rate, weight_decay):
    optimizer = jd.Recipe().replace(optimizer=name).optimizer
    assert (optimizer.learning_rate, optimizer.weight_decay) == (learning_rate, weight_decay)


@pytest.fixture(scope="module")
def muon_step():
    """Ill-conditioned gradients, and Muon's first updates for them."""
    rng, params = np.random.default_rng(0), {"kernel": np.zeros((3, 3, 4, 8), "f4"), "bias": np.zeros(8, "f4")}
    gradients = jax.tree.map(lambda leaf: (rng.normal(size=leaf.shape) * np.geomspace(1, 20, 8)).astype("f4"), params)
    muon = build_optimizer(Optimizer("muon"), {})
    compute_updates = jax.jit(lambda gradients: muon.update(gradients, muon.init(params), params, learning_rate=1)[0])
    return gradients, jax.device_get(compute_updates(gradients))


def test_muon_orthogonalizes_kernel_update(muon_step):
    gradient, update = (tree["kernel"].reshape(36, 8) for tree in muon_step)
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    np.testing.assert_allclose(left.T @ -update @ right.T / (0.2 * 36**0.5), np.eye(8), atol=0.35)


def test_muon_updates_bias_with_adam(muon_step):
    gradient, update = (tree["bias"] for tree in muon_step)
    np.testing.assert_allclose(update / abs(update[0]), -np.sign(gradient), rtol=1e-4)


@pytest.mark.parametrize("optimizer", [optax.polyak_sgd(0.5), optax.lbfgs()], ids=["polyak", "lbfgs"])
def test_optimizer_with_extra_arguments_trains_identically_on_two_devices(optimizer):
    recipe = RECIPE.replace(optimizer=optimizer, batch_size=len(FEATURES), epochs=3)
    data = jd.Dataset(FEATURES, FEATURES[:, 0] > 3)
    expected, actual = (fit(recipe, data, devices=count, platform="cpu").history.loss for count in (1, 2))
    assert expected.iloc[-1] < 0.9 * expected[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
