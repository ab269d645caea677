"""Custom losses and metrics, soft labels and example weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special
from sklearn import metrics

import jaxdigits as jd
from tests.support.numerics import assert_trees_close
from tests.support.training import fit

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(400, 2)).astype("f4")
TARGETS = 500 + 100 * POINTS[:, 0] + RNG.normal(0, 30, 400)
QUADRANT_DATA, REGRESSION_DATA = jd.Dataset(POINTS, (POINTS > 0) @ [1, 2]), jd.Dataset(POINTS, TARGETS)
MLP = jd.Recipe(model=(jd.Dense(8),), optimizer=jd.Optimizer(learning_rate=0.03), batch_size=30, epochs=4)


def make_pinball_loss(quantile):
    return lambda predictions, y: jnp.maximum(quantile * (y - predictions), (1 - quantile) * (predictions - y))


def test_custom_cross_entropy_on_two_devices_matches_default_loss():
    run = fit(MLP, QUADRANT_DATA, loss=optax.softmax_cross_entropy_with_integer_labels, devices=2, platform="cpu")
    expected = fit(MLP, QUADRANT_DATA).history.validation_loss
    np.testing.assert_allclose(run.history.validation_own_loss, expected, rtol=1e-4)


@pytest.fixture(scope="module")
def quantile_run(tmp_path_factory):
    recipe = MLP.replace(task="regression", loss=make_pinball_loss(0.9), epochs=20)
    return fit(recipe, REGRESSION_DATA, out=tmp_path_factory.mktemp("quantile"))


def test_custom_loss_selects_best_epoch(quantile_run):
    history = quantile_run.history
    assert quantile_run.best_epoch == history.validation_own_loss.argmin() + 1 != history.validation_loss.argmin() + 1


def test_custom_loss_is_reported_in_target_units(quantile_run):
    expected = metrics.mean_pinball_loss(quantile_run.validation.targets, quantile_run.validation.outputs, alpha=0.9)
    assert quantile_run.history.validation_own_loss.min() == pytest.approx(expected, rel=1e-4)


def test_custom_loss_is_minimized(quantile_run):
    assert 0.82 < (jd.predict(jd.load(quantile_run.path), POINTS).labels > TARGETS).mean() < 0.96


def test_loaded_run_describes_custom_loss_but_cannot_train_with_it(quantile_run):
    loaded = jd.load(quantile_run.path)
    assert loaded.recipe.to_dict() == quantile_run.recipe.to_dict()
    with pytest.raises(jd.UserError, match=r"replace\(loss="):
        jd.refit(loaded, REGRESSION_DATA, devices=1, progress=False)


def test_resume_requires_equivalent_custom_loss(quantile_run):
    def resume_run(quantile):
        loss = make_pinball_loss(quantile)
        return fit(quantile_run.recipe, REGRESSION_DATA, loss=loss, out=quantile_run.path, resume=True)

    assert resume_run(0.9).weights_sha256 == quantile_run.weights_sha256
    with pytest.raises(jd.UserError, match="another loss"):
        resume_run(0.5)


def test_custom_metric_counts_each_validation_example_once(tmp_path):
    def is_in_top_two(logits, y):
        return (logits.argsort()[:, -2:] == y[:, None]).any(-1)

    recipe = MLP.replace({"optimizer.learning_rate": 1e-3}, metrics={"top_two": is_in_top_two}, epochs=1)
    run = fit(recipe, QUADRANT_DATA, out=tmp_path)
    expected = metrics.top_k_accuracy_score(run.validation.targets, run.validation.outputs, k=2)
    assert jd.load(tmp_path).history.validation_top_two[0] == pytest.approx(expected)
    assert 0 < expected < 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda logits, y: logits.mean()}, "own_loss must return a value for each example"),
        ({"loss": "focal"}, "loss='focal'"),
        ({"loss": make_pinball_loss(0.5), "label_smoothing": 0.1}, "label_smoothing has no effect"),
        ({"metrics": {"loss": make_pinball_loss(0.5)}}, "cannot be named 'loss'"),
        ({"metrics": ["accuracy"]}, "metrics="),
    ],
)
def test_fit_rejects_invalid_custom_loss_or_metric(settings, message):
    with pytest.raises(jd.UserError, match=message):
        fit(MLP, QUADRANT_DATA, **settings)


def test_loss_with_params_matches_weight_decay(tmp_path):
    def compute_penalized_loss(logits, y, *, params):
        penalty = sum((layer["kernel"] ** 2).sum() for layer in params.values()) / 2
        return optax.softmax_cross_entropy_with_integer_labels(logits, y) + 0.1 * penalty

    recipe = MLP.replace(optimizer=jd.Optimizer("sgd", 0.1), epochs=1)
    run = fit(recipe, QUADRANT_DATA, loss=compute_penalized_loss, devices=2, platform="cpu", out=tmp_path)
    expected = fit(recipe, QUADRANT_DATA, optimizer={"weight_decay": 0.1})
    assert_trees_close(run.weights.params, expected.weights.params, rtol=1e-4, atol=1e-5)
    assert run.history.validation_own_loss[0] > run.history.validation_loss[0] + 0.1
    assert jd.evaluate(jd.load(tmp_path), QUADRANT_DATA).loss > 0


class Autoencoder(nn.Module):
    sows_loss: bool = False

    @nn.compact
    def __call__(self, x):
        hidden = nn.Dense(3)(x)
        logits, errors = nn.Dense(4)(hidden), ((nn.Dense(2)(hidden) - x) ** 2).sum(-1)
        if not self.sows_loss:
            return logits, {"errors": errors}
        self.sow("losses", "reconstruction", errors)
        return logits


def test_loss_with_auxiliary_outputs_matches_sown_loss(tmp_path):
    def compute_joint_loss(logits, y, *, auxiliary):
        return optax.softmax_cross_entropy_with_integer_labels(logits, y) + multiplier * auxiliary["errors"]

    recipe, multiplier = MLP.replace(model=Autoencoder(), loss=compute_joint_loss, epochs=1), 1
    run = fit(recipe, QUADRANT_DATA, devices=2, platform="cpu", out=tmp_path)
    expected = fit(recipe, QUADRANT_DATA, model=Autoencoder(sows_loss=True), loss=None)
    assert_trees_close(run.weights.params, expected.weights.params, rtol=1e-4, atol=1e-5)
    assert run.history.validation_own_loss[0] > run.history.validation_loss[0]
    assert jd.predict(jd.load(tmp_path, model=Autoencoder()), POINTS).probabilities.shape == (400, 4)
    with pytest.raises(jd.UserError, match="custom loss, and code is never stored"):
        jd.refit(jd.load(tmp_path, model=Autoencoder()), QUADRANT_DATA, devices=1, progress=False)
    multiplier = 2
    with pytest.raises(jd.UserError, match="another loss"):
        fit(recipe, QUADRANT_DATA, epochs=2, out=tmp_path, resume=True)
    with pytest.raises(jd.UserError, match="loss ignores `auxiliary`"):
        fit(recipe, QUADRANT_DATA, loss=None)
    with pytest.raises(jd.UserError, match="takes `auxiliary`, but received none"):
        fit(recipe, QUADRANT_DATA, model=())


def take_step(batch, data=QUADRANT_DATA, **settings):
    """Return the outputs before one SGD step on `batch`, and the parameters and metrics after it."""
    learner = jd.Learner(MLP.replace(optimizer="sgd", **settings), data)
    state = learner.init(jax.random.key(0))
    updated, values = learner.step(state, batch)
    return np.asarray(learner.outputs(state, batch.x)), (updated.params, values)


@pytest.mark.parametrize(("task", "class_count"), [("multiclass", 4), ("binary", 2)])
def test_soft_labels_match_scipy(task, class_count):
    labels = RNG.dirichlet(np.ones(class_count), 16).astype("f4")
    data = jd.Dataset(POINTS, np.arange(400) % class_count)
    logits, (_, values) = take_step(jd.Batch(POINTS[:16], labels), data, task=task)
    logits = np.c_[0 * logits, logits] if task == "binary" else logits
    assert values["loss"] == pytest.approx(-(labels * special.log_softmax(logits, 1)).sum(1).mean(), rel=1e-5)
    assert values["accuracy"] == pytest.approx(labels[np.arange(16), logits.argmax(1)].mean(), rel=1e-5)


def test_example_weights_equal_repeated_examples():
    counts, labels = np.array([0, 3, 1, 2]), np.arange(4)
    _, expected = take_step(jd.Batch(POINTS[:4].repeat(counts, 0), labels.repeat(counts)))
    assert_trees_close(take_step(jd.Batch(POINTS[:4], labels, counts))[1], expected, rtol=1e-5, atol=1e-6)


def test_zero_weights_give_zero_loss():
    assert take_step(jd.Batch(POINTS[:4], np.arange(4), np.zeros(4)))[1][1]["loss"] == 0


@pytest.mark.parametrize(
    ("y", "weight", "message"),
    [
        (np.eye(4)[:, :3], None, r"shape \(4,\) or \(4, 4\), got \(4, 3\)"),
        (np.arange(4), np.ones((4, 1)), r"weight must have shape \(4,\)"),
        (np.arange(4), -np.ones(4), "nonnegative"),
    ],
)
def test_step_rejects_invalid_targets(y, weight, message):
    with pytest.raises(jd.UserError, match=message):
        take_step(jd.Batch(POINTS[:4], y, weight))
