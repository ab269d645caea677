from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics

import jaxdigits as jd
from jaxdigits import backends
from jaxdigits.runs.monitor import compute_split_metrics, resolve_monitor
from jaxdigits.training.step_runner import StepRunner
from tests.support.training import fit

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.choice(3, 240, p=[0.7, 0.2, 0.1])
FEATURES = RANDOM.normal(np.eye(3, 4)[LABELS]).astype("f4")
DATA = jd.Dataset(FEATURES, LABELS)
RECIPE = jd.Recipe(optimizer=jd.Optimizer("sgd", 0.3), batch_size=16, epochs=6, validation=0.4)

compute_macro_f1 = partial(metrics.f1_score, average="macro")


def compute_error(logits, y):
    return logits.argmax(-1) != y


def find_best_epoch(history, name, ascending):
    return history.sort_values([f"validation_{name}", "validation_loss"], ascending=[ascending, True]).epoch.iloc[0]


@pytest.fixture(scope="module")
def default_run():
    return fit(RECIPE, DATA)


def test_default_history_has_no_whole_split_metric(default_run):
    assert list(default_run.history.filter(like="validation")) == ["validation_accuracy", "validation_loss"]


@pytest.mark.parametrize("is_accelerator", [False, True], ids=["synchronous", "deferred"])
def test_monitor_macro_f1_keeps_best_epoch(default_run, monkeypatch, is_accelerator):
    monkeypatch.setattr(backends, "is_accelerator", lambda platform: is_accelerator)
    run = fit(RECIPE, DATA, monitor="macro_f1")
    assert run.best_epoch == find_best_epoch(run.history, "macro_f1", ascending=False) != default_run.best_epoch
    expected = compute_macro_f1(run.validation.targets, run.validation.predicted)
    assert run.history.validation_macro_f1.max() == pytest.approx(expected)


def test_monitor_controls_early_stopping_and_plateau():
    negated_loss = jd.Metric(metrics.log_loss, higher_is_better=True)  # gets worse as training progresses
    recipe = RECIPE.replace({"optimizer.learning_rate": 0.01}, schedule=jd.Schedule("plateau", patience=1, factor=0.5))
    run = fit(recipe, DATA, metrics={"log_loss": negated_loss}, monitor="log_loss", patience=2)
    np.testing.assert_allclose(run.history.validation_log_loss, run.history.validation_loss, rtol=1e-5)
    assert run.best_epoch == 1
    assert run.history.learning_rate.tolist() == pytest.approx([0.01, 0.01, 0.005])


def test_run_with_custom_monitor_resumes_loads_and_refits(tmp_path):
    recipe = RECIPE.replace(metrics={"error": compute_error}, monitor="error")
    fit(recipe, DATA, epochs=3, out=tmp_path)
    run, loaded = fit(recipe, DATA, out=tmp_path, resume=True), jd.load(tmp_path)
    assert loaded.best_epoch == find_best_epoch(run.history, "accuracy", ascending=False)
    np.testing.assert_allclose(jd.predict(loaded, FEATURES).outputs, jd.predict(run, FEATURES).outputs, rtol=1e-6)
    assert jd.refit(loaded, DATA, epochs=1, devices=1, progress=False).steps == 15
    with pytest.raises(jd.UserError, match=r"Unknown monitor 'error'.* pass it in `metrics`"):
        fit(loaded.recipe, DATA)


def test_resume_rejects_changed_metric_direction(tmp_path):
    higher, lower = ({"log_loss": jd.Metric(metrics.log_loss, higher_is_better=each)} for each in (True, False))
    fit(RECIPE, DATA, metrics=lower, monitor="log_loss", epochs=1, out=tmp_path)
    with pytest.raises(jd.UserError, match="another recipe: metrics"):
        fit(RECIPE, DATA, metrics=higher, monitor="log_loss", out=tmp_path, resume=True)


def test_metric_cannot_modify_validation_outputs(default_run):
    def clear_arguments(targets, outputs):
        targets[:], outputs[:] = 0, 0
        return float("nan")

    run = fit(RECIPE, DATA, metrics={"undefined": jd.Metric(clear_arguments, higher_is_better=True)})
    assert run.validation.to_dict() == default_run.validation.to_dict()


@pytest.mark.parametrize(
    ("name", "reference", "expected_sign"),
    [
        ("balanced_accuracy", lambda y, outputs: metrics.balanced_accuracy_score(y, outputs.argmax(1)), -1),
        ("auc", partial(metrics.roc_auc_score, multi_class="ovr"), -1),
        ("top_2_accuracy", partial(metrics.top_k_accuracy_score, k=2), -1),
        ("rmse", metrics.root_mean_squared_error, 1),
    ],
)
def test_built_in_monitor_matches_scikit_learn(name, reference, expected_sign):
    outputs = np.random.default_rng(1).dirichlet(np.ones(3), len(LABELS))
    task, classes, outputs = (
        ("regression", None, outputs[:, 0]) if name == "rmse" else ("multiclass", (0, 1, 2), outputs)
    )
    recipe = jd.Recipe(task=task, monitor=name)
    assert compute_split_metrics(recipe, classes, LABELS, outputs) == {name: pytest.approx(reference(LABELS, outputs))}
    assert resolve_monitor(recipe, classes, LABELS).sign == expected_sign


@pytest.mark.parametrize(
    ("task", "function", "expected_sign"),
    [
        ("multiclass", lambda logits, y: (logits.argsort()[:, -2:] == y[:, None]).any(-1), -1),
        ("multiclass", lambda logits, y: (logits.argmax(-1) == y) & (y == 2), -1),
        ("multiclass", optax.softmax_cross_entropy_with_integer_labels, 1),
        ("binary", lambda logits, y: (jax.nn.sigmoid(logits) - y) ** 2, 1),
        ("binary", lambda logits, y: (logits > 0) == y, -1),
        ("regression", lambda values, y: abs(values - y) < 10, -1),
        ("regression", lambda values, y: (jnp.log1p(values) - jnp.log1p(y)) ** 2, 1),
    ],
)
def test_resolve_monitor_infers_direction_of_per_example_metric(task, function, expected_sign):
    classes = {"multiclass": (0, 1, 2), "binary": (0, 1)}.get(task)
    recipe = jd.Recipe(task=task, metrics={"auc": function}, monitor="auc")  # it hides the built-in metric
    assert resolve_monitor(recipe, classes, LABELS % 2 if task == "binary" else LABELS).sign == expected_sign


def monitor_custom(function):
    return {"metrics": {"custom": function}, "monitor": "custom"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monitor": "macro-f1"}, "Did you mean 'macro_f1'"),
        ({"monitor": "own_loss"}, "Unknown monitor"),
        ({"monitor": "rmse"}, "does not apply to task=multiclass"),
        ({"monitor": "macro_f1", "task": "regression"}, "does not apply to task=regression"),
        ({"monitor": "top_3_accuracy"}, "does not apply to task=multiclass with 3 classes"),
        ({"monitor": "macro_f1", "validation": 0}, "needs validation examples"),
        (monitor_custom(lambda logits, y: jax.nn.softmax(logits).max(-1)), "Cannot rank by monitor=custom"),
        (monitor_custom(lambda values, y: values - y) | {"task": "regression"}, "Cannot rank by monitor=custom"),
        (monitor_custom(lambda logits, y: compute_error(logits, y).mean()), "for each example.* jd.Metric"),
        (monitor_custom(jd.Metric(lambda y, outputs: y, higher_is_better=True)), "must return one number"),
        ({"metrics": {"f1": jd.Metric(compute_macro_f1, higher_is_better=True)}}, r"'f1' failed .* \(96, 3\)"),
    ],
)
def test_fit_rejects_invalid_monitor_or_metric_before_compiling(monkeypatch, settings, message):
    monkeypatch.delattr(StepRunner, "__init__")
    with pytest.raises(jd.UserError, match=message):
        fit(RECIPE, DATA, **settings)


def test_fit_rejects_auc_of_single_validation_class():
    data = jd.Dataset(FEATURES, LABELS, validation=(FEATURES[:5], np.zeros(5, int)))
    with pytest.raises(jd.UserError, match="monitor=auc is undefined"):
        fit(RECIPE, data, monitor="auc")


@pytest.mark.parametrize(("function", "higher_is_better"), [("f1", True), (metrics.log_loss, "min")])
def test_metric_rejects_invalid_arguments(function, higher_is_better):
    with pytest.raises(jd.UserError, match="Metric expects a function and a bool"):
        jd.Metric(function, higher_is_better=higher_is_better)
