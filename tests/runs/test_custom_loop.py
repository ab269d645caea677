import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxdigits as jd
from tests.support.training import fit

POINTS = np.random.default_rng(0).normal(5, 3, size=(64, 2)).astype("f4")
LABELS = (POINTS[:, 0] > 5).astype("i4")
DATA = jd.Dataset(POINTS, np.array(["left", "right"])[LABELS])
RECIPE = jd.Recipe(model=(jd.Dense(4), jd.BatchNorm()), optimizer=jd.Optimizer("sgd", 0.3), averaging=0.5)


@pytest.fixture(scope="module")
def learner():
    return jd.Learner(RECIPE, DATA)


@pytest.fixture(scope="module")
def state(learner):
    state, step = jax.jit(learner.init)(jax.random.key(0)), jax.jit(learner.step)
    for _ in range(5):
        state, _ = step(state, jd.Batch(POINTS, LABELS))
    return state


def test_make_run_predicts_evaluates_saves_and_loads(learner, state, tmp_path, caplog):
    run, expected = jd.make_run(learner, state), jax.jit(learner.predict)(state, POINTS)
    loaded = jd.load(run.save(tmp_path).path)
    for each in (run, loaded):
        np.testing.assert_allclose(jd.predict(each, POINTS).probabilities, expected, atol=1e-6)
        assert jd.evaluate(each, DATA).accuracy == np.mean(expected.argmax(1) == LABELS)
        assert (each.to_dict()["steps"], each.classes, len(each.history)) == (5, ("left", "right"), 0)
    assert "5 steps" in repr(loaded) and not caplog.messages
    with pytest.raises(jd.UserError, match="no optimizer state"):
        fit(RECIPE, DATA, out=tmp_path, resume=True)


def test_make_run_exports(learner, state, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    directory = jd.export(jd.make_run(learner, state), tmp_path / "export")
    actual, *_ = onnxruntime.InferenceSession(directory / "model.onnx").run(None, {"x": POINTS})
    np.testing.assert_allclose(actual, jax.jit(learner.predict)(state, POINTS), atol=1e-5)


def test_make_run_with_data_recognizes_training_examples(learner, state):
    test = jd.Dataset(np.concatenate([POINTS[:3], POINTS[:2] + 1]), ["left"] * 5)
    assert jd.evaluate(jd.make_run(learner, state, DATA), test).seen_in_training == 3


def test_load_rejects_changed_module_of_make_run(tmp_path):
    learner = jd.Learner(jd.Recipe(model=nn.Sequential([nn.Dense(2), nn.tanh])), DATA)
    jd.make_run(learner, learner.init(jax.random.key(0))).save(tmp_path)
    assert jd.load(tmp_path, model=learner.recipe.model).steps == 0
    with pytest.raises(jd.UserError, match="code has changed"):
        jd.load(tmp_path, model=nn.Sequential([nn.Dense(2), nn.relu]))


def test_make_run_rejects_invalid_state(learner, state):
    state = jax.device_get(state)
    invalid_states = {
        "expects a Learner and a State": state.weights,
        "pmap or vmap": jax.tree.map(lambda leaf: leaf[None], state),
        "not of this learner's model": state._replace(average=jax.tree.map(lambda leaf: leaf[None], state.average)),
        "diverged": state._replace(average=jax.tree.map(lambda leaf: leaf * np.nan, state.average)),
    }
    for message, invalid_state in invalid_states.items():
        with pytest.raises(jd.UserError, match=message):
            jd.make_run(learner, invalid_state)
