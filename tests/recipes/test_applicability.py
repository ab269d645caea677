"""Every setting that the user gives takes effect or is rejected."""

from dataclasses import fields

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxdigits as jd
from jaxdigits.backends.compiler_options import get_compiler_options
from tests.support.training import fit

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(40, 4, 6, 1), dtype="u1")
TABLE = RNG.normal(5, 2, (40, 3)).astype("f4")
LABELS = RNG.integers(2, size=40)


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.Dense(2)(x))


BASE_RECIPE = jd.Recipe(batch_size=8, optimizer=jd.Optimizer(learning_rate=0.3), validation=0.3, seed=3)
SCENARIOS = {
    "images": (BASE_RECIPE, jd.Dataset(IMAGES, LABELS)),
    "custom regression": (BASE_RECIPE.replace(task="regression", model=Linear()), jd.Dataset(TABLE, LABELS)),
}
CHANGED_VALUES = {
    "name": "renamed",
    "model": (jd.Dense(3),),
    "backbone": "resnet18",
    "initialiser": "pytorch",
    "task": "binary",
    "regression_loss": "mae",
    "loss": lambda outputs, y: jnp.square(outputs).reshape(len(y), -1).sum(1),
    "metrics": {"label": lambda outputs, y: y},
    "label_smoothing": 0.2,
    "scaling": "unit",
    "optimizer": "sgd",
    "schedule": "cosine",
    "augment": {"flip_horizontal": True},
    "averaging": 0.3,
    "precision": "bfloat16",
    "batch_size": 4,
    "epochs": 3,
    "steps": 7,
    "validate_every": 3,
    "validation": 0.2,
    "test": 0.2,
    "refit": True,
    "monitor": "score",
    "keep_best": False,
    "patience": 1,
    "seed": 1,
    "split_seed": 1,
    "image_size": (2, 2),
    "resize": "crop",
    "usual_shape": (2, 12, 2),
    "usual_classes": 1,
    "checkpoint_interval": 0,
    "deterministic": True,
    "cuda_graph": True,
    "log_steps": True,
    "tta": 2,
}


def compute_run_signature(recipe, data):
    run = fit(recipe, data)
    histories = list(run.history), len(run.history), len(run.step_history)
    return jd.evaluate(run, data).loss, run.weights_sha256, histories, run.recipe.name, run.problem.inputs.resize


@pytest.fixture(scope="module", params=SCENARIOS)
def scenario(request):
    return *SCENARIOS[request.param], compute_run_signature(*SCENARIOS[request.param])


@pytest.mark.parametrize("name", [field.name for field in fields(jd.Recipe)])
def test_setting_takes_effect_or_is_rejected(scenario, name):
    recipe, data, baseline = scenario
    if name == "backbone" and data.splits["all"].x.ndim == 4:
        assert jd.summary(recipe.replace(backbone="resnet18")).parameters > 10**7  # training would need its weights
        return
    if name == "deterministic":  # a CPU always is, so only the GPU's compiler options differ
        assert get_compiler_options("gpu", deterministic=True) != get_compiler_options("gpu")
        return
    if name.startswith("usual_"):  # they describe the data where there is none
        counts = (jd.summary(jd.Recipe().replace(change)).parameters for change in ({}, {name: CHANGED_VALUES[name]}))
        assert len(set(counts)) == 2
        return
    try:
        assert compute_run_signature(recipe.replace({name: CHANGED_VALUES[name]}), data) != baseline
    except jd.UserError as error:
        assert name in str(error).lower()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"averaging": 0.999}, "not a decay"),
        ({"epochs": 3, "steps": 7}, "epochs=3 has no effect"),
        ({"optimizer": {"name": "sgd", "epsilon": 0.1}}, "epsilon has no effect"),
        ({"optimizer": {"accumulation_steps": 8}, "steps": 7}, "accumulation_steps=8 exceeds the 7 steps"),
    ],
)
def test_fit_rejects_misleading_setting(settings, message):
    with pytest.raises(jd.UserError, match=message):
        fit(*SCENARIOS["images"], **settings)


def test_named_recipe_may_have_inapplicable_settings():
    recipe = jd.recipe("image-small", model=(), augment=None, task="regression", epochs=1)
    data = jd.Dataset(IMAGES, LABELS)
    assert jd.Learner(recipe, data).problem.inputs.shape == (4, 6, 1)
    assert jd.Learner(recipe.replace(image_size=(32, 32)), data).problem.inputs.shape == (32, 32, 1)


def test_image_size_resizes_arrays_as_it_does_files(tmp_path):
    run = fit(*SCENARIOS["images"], image_size=(3, 3), resize="crop", out=tmp_path / "run")
    Image.fromarray(IMAGES[0, ..., 0]).save(tmp_path / "image.png")
    expected = jd.predict(run, tmp_path / "image.png").probabilities
    np.testing.assert_allclose(jd.predict(jd.load(run.path), IMAGES[:1]).probabilities, expected, rtol=1e-6)
