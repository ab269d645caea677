"""The current version of custom code is what trains, and a stored run detects an edit."""

import json
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdigits as jd
from jaxdigits.layers import base
from jaxdigits.runs import manifest
from tests.support.training import fit

FEATURES = np.random.default_rng(0).normal(size=(96, 3)).astype("f4")
DATA = jd.Dataset(FEATURES, (FEATURES[:, 0] > 0).astype(int))
RECIPE = jd.Recipe(
    model=(jd.Dense(8),), batch_size=16, epochs=2, validation=0, optimizer=jd.Optimizer(learning_rate=0.03)
)

fit_mlp = partial(fit, RECIPE, DATA)


@pytest.fixture
def code():
    """Custom code that reads mutable values, as code in a notebook reads globals."""
    code = SimpleNamespace(activation=nn.relu, dropout=0.2, momentum=0.9, penalty=0.1, boundary=900, gain=2.0)
    code.class_weights, code.offsets = np.ones(2, "f4"), np.zeros(5000, "f4")

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(not train, momentum=code.momentum)(nn.Dense(8)(x))
            x = code.activation(x + jnp.asarray(code.offsets)[-8:])
            self.sow("losses", "activity", code.penalty * x**2)
            return nn.Dense(2)(nn.Dropout(code.dropout)(x, not train))

    def compute_loss(logits, y):
        return jnp.asarray(code.class_weights)[y] * optax.softmax_cross_entropy_with_integer_labels(logits, y)

    with mock.patch.dict(base._LAYER_CLASSES):

        @dataclass(frozen=True)
        class Amplifier(jd.Layer):
            def __call__(self, x, params, context):
                return code.gain * x

        code.settings = {
            "module": {"model": Network()},
            "layer": {"model": (jd.Dense(8), Amplifier())},
            "loss": {"loss": compute_loss},
            "optimizer": {"optimizer": optax.sgd(lambda count: jnp.where(count < code.boundary, 0.1, 0.01))},
        }
        yield code


EDITS = [
    ("module", "activation", nn.tanh, "model"),
    ("module", "offsets", np.r_[np.zeros(4999), 1].astype("f4"), "model"),
    ("module", "dropout", 0.5, "model"),
    ("module", "momentum", 0.5, "model"),
    ("module", "penalty", 1.0, "model"),
    ("layer", "gain", 3.0, "model"),
    ("loss", "class_weights", np.float32([1, 1.1]), "loss"),
    ("optimizer", "boundary", 5, "optimizer"),
]


@pytest.mark.parametrize(("kind", "name", "value", "setting"), EDITS, ids=[edit[1] for edit in EDITS])
def test_edited_code_trains_differently_and_cannot_resume(code, kind, name, value, setting, tmp_path):
    original = fit_mlp(out=tmp_path, **code.settings[kind])
    setattr(code, name, value)

    assert fit_mlp(**code.settings[kind]).weights_sha256 != original.weights_sha256
    with pytest.raises(jd.UserError, match=f"another {setting}: its code"):
        fit_mlp(out=tmp_path, resume=True, **code.settings[kind])


def test_custom_metric_reads_current_closure_value():
    threshold = [0.0]
    metrics = {"exceeds": lambda logits, y: logits[:, 0] > threshold[0]}
    assert fit_mlp(metrics=metrics).history.exceeds.min() > 0
    threshold[0] = 1e9
    assert fit_mlp(metrics=metrics).history.exceeds.max() == 0


def test_unchanged_code_is_not_recompiled(code, monkeypatch):
    expected = fit_mlp(validation=0.1, **code.settings["module"]).weights_sha256
    monkeypatch.setattr(jax.stages.Lowered, "compile", None)
    assert fit_mlp(validation=0.1, **code.settings["module"]).weights_sha256 == expected


def test_load_accepts_edit_that_affects_only_training(code, tmp_path):
    run = fit_mlp(out=tmp_path, **code.settings["module"])
    code.dropout = 0.5
    assert jd.load(tmp_path, **code.settings["module"]).weights_sha256 == run.weights_sha256


def test_load_and_predict_reject_edited_module(code, tmp_path):
    run = fit_mlp(out=tmp_path, **code.settings["module"])
    code.activation = nn.tanh
    with pytest.raises(jd.UserError, match="model's code has changed"):
        jd.load(tmp_path, **code.settings["module"])
    with pytest.raises(jd.UserError, match="model's code has changed"):
        jd.predict(run, DATA)


def test_resume_recognizes_code_after_library_upgrade(code, tmp_path, monkeypatch):
    settings = code.settings["module"] | code.settings["loss"] | code.settings["optimizer"]
    fit_mlp(out=tmp_path, **settings)
    monkeypatch.setattr(manifest, "version", lambda name: "99")
    monkeypatch.setattr(manifest, "hash_optimizer_program", lambda learner: "another program")

    code.boundary = 5
    with pytest.raises(jd.UserError, match="another optimizer"):
        fit_mlp(out=tmp_path, resume=True, epochs=3, **settings)
    code.boundary = 900
    assert fit_mlp(out=tmp_path, resume=True, epochs=3, **settings).resumed_from_step == 12
    assert json.loads((tmp_path / "run.json").read_text())["environment"]["versions"]["jax"] == "99"
