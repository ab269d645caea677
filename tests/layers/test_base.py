"""Custom layers: a subclass of `Layer` is enough to train, save, load and export."""

from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jaxdigits as jd
from jaxdigits.core.data_spec import make_default_spec
from jaxdigits.layers import base
from jaxdigits.layers.conv import convolve
from tests.support.numerics import assert_trees_close
from tests.support.training import fit

IMAGES = np.random.default_rng(0).integers(256, size=(32, 24, 22, 3), dtype="u1")
DATA = jd.Dataset(IMAGES, np.arange(32) % 2)
RECIPE = jd.Recipe(batch_size=16, epochs=2, validation=0, scaling="unit", optimizer=jd.Optimizer("sgd", 0.01))


@pytest.fixture(scope="module", autouse=True)
def restore_layer_registry():
    with mock.patch.dict(base._LAYER_CLASSES):
        yield


@pytest.fixture(scope="module")
def mixer_class():
    @dataclass(frozen=True)
    class PixelMixer(jd.Layer):
        """Needs NHWC inputs. Its kernel is as large as those whose gradient the CPU backend does not all-reduce."""

        kind = "pixel_mixer"

        gain: float = 1.0

        def init_params(self, seed, shape, initializer):
            return {"kernel": self.gain * jnp.eye(shape[0] * shape[1], k=1)}

        def __call__(self, x, params, context):
            planes = x.transpose(0, 3, 1, 2)
            mixed = planes.reshape(-1, len(params["kernel"])) @ params["kernel"]
            return mixed.reshape(planes.shape).transpose(0, 2, 3, 1)

    return PixelMixer


@pytest.fixture(scope="module")
def mixer_run(mixer_class, tmp_path_factory):
    model = [{"kind": "residual", "body": [{"kind": "pixel_mixer", "gain": -0.5}]}]
    return fit(RECIPE, DATA, model=model, devices=2, platform="cpu", out=tmp_path_factory.mktemp("mixer"))


def compute_mixer_probabilities(run):
    params, pixels = run.weights.params, IMAGES.reshape(32, -1, 3) / 255
    hidden = (pixels + params["PixelMixer_0"]["kernel"].T @ pixels).clip(0).reshape(32, -1)
    return softmax(hidden @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"], axis=1)


def test_custom_layer_trains_identically_on_one_and_two_devices(mixer_run):
    kernel = mixer_run.weights.params["PixelMixer_0"]["kernel"]
    assert (mixer_run.environment["devices"], kernel.shape) == (2, (528, 528))
    assert abs(kernel + 0.5 * np.eye(528, k=1)).max() > 1e-4
    assert_trees_close(mixer_run.weights, fit(mixer_run.recipe, DATA, platform="cpu").weights, atol=1e-6)


def test_custom_layer_loads_with_its_settings(mixer_class, mixer_run):
    loaded = jd.load(mixer_run.path)
    assert loaded.recipe.model == (jd.Residual((mixer_class(-0.5),)),)
    assert loaded.weights_sha256 == mixer_run.weights_sha256


def test_custom_layer_receives_nhwc_images(mixer_run):
    actual = jd.predict(jd.load(mixer_run.path), IMAGES).probabilities
    np.testing.assert_allclose(actual, compute_mixer_probabilities(mixer_run), atol=1e-5)


@pytest.fixture(scope="module")
def mixer_export(mixer_run):
    return jd.export(jd.load(mixer_run.path))


def test_custom_layer_exports_to_stablehlo(mixer_run, mixer_export):
    exported = jax.export.deserialize(bytearray((mixer_export / "model.stablehlo").read_bytes()))
    np.testing.assert_allclose(exported.call(IMAGES), compute_mixer_probabilities(mixer_run), atol=1e-5)


def test_custom_layer_exports_to_onnx(mixer_run, mixer_export):
    session = pytest.importorskip("onnxruntime").InferenceSession(mixer_export / "model.onnx")
    np.testing.assert_allclose(session.run(None, {"x": IMAGES})[0], compute_mixer_probabilities(mixer_run), atol=1e-5)


def test_subclass_of_built_in_layer_keeps_its_code_when_stored(tmp_path):
    class NegatedConv(jd.Conv):
        def __call__(self, x, params, context):
            return -super().__call__(x, params, context)

    run = jd.load(fit(RECIPE, DATA, model=(NegatedConv(2), jd.Pool()), out=tmp_path).path)
    assert run.recipe.model == (NegatedConv(2), jd.Pool())
    pooled, head = jd.layer_outputs(run, IMAGES)["Pool_0"], run.weights.params["Dense_0"]
    assert pooled.min() < 0 and pooled.max() <= 0
    expected = softmax(pooled.reshape(32, -1) @ head["kernel"] + head["bias"], axis=1)
    np.testing.assert_allclose(jd.predict(run, IMAGES).probabilities, expected, rtol=1e-4)


def test_redefined_layer_class_replaces_earlier_one():
    for _ in range(2):

        @dataclass(frozen=True)
        class Redefined(jd.Layer):
            size: int = 1

    recipe = jd.recipe("mnist-cnn", model=[{"kind": "Redefined", "size": 2}, Redefined(3), jd.Pool()])
    assert recipe.model == (Redefined(2), Redefined(3), jd.Pool())


def test_custom_layer_rejects_built_in_kind():
    with pytest.raises(jd.UserError, match="kind='conv'"):
        type("CustomConv", (jd.Layer,), {"kind": "conv"})


@pytest.mark.parametrize("calls_convolution", [True, False])
def test_custom_layer_that_convolves_stays_out_of_cpu_loop(calls_convolution):
    class Smoothing(jd.Layer):
        def __call__(self, x, params, context):
            return convolve(x, jnp.ones((3, 3, 1, 1)), 1, ((1, 1), (1, 1))) if calls_convolution else x / 2

    recipe = jd.Recipe(model=(Smoothing(),))
    assert jd.Learner(recipe, make_default_spec(recipe), platform="cpu").model.uses_xla_convolution == calls_convolution
