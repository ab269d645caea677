import sys

import jax
import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.models.timm_weights import load_backbone_variables
from tests.support.numerics import assert_trees_close
from tests.support.synthetic_resnets import compute_reference_features, make_resnet_tensors

save_file = pytest.importorskip("safetensors.numpy").save_file

IMAGES = np.random.default_rng(0).normal(size=(2, 45, 38, 3)).astype("f4")
ARCHITECTURES = {"resnet18": {}, "resnet50": {"block_counts": (3, 4, 6, 3), "bottleneck": True}}


@pytest.fixture(scope="module")
def resnet18_tensors():
    return make_resnet_tensors()


def write_weights(tensors, directory):
    save_file(tensors, directory / "model.safetensors")
    return directory


@pytest.mark.parametrize(("architecture", "backend"), [("resnet18", "tuned"), ("resnet50", "native")])
def test_pretrained_logits_match_numpy(tmp_path, architecture, backend):
    tensors = make_resnet_tensors(**ARCHITECTURES[architecture])
    module, variables = jd.pretrained(write_weights(tensors, tmp_path))
    expected = compute_reference_features(tensors, IMAGES) @ tensors["fc.weight"].T + tensors["fc.bias"]
    assert_trees_close(jax.jit(module.clone(lowering=backend).apply)(variables, IMAGES), expected, scaled_atol=2e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_pretrained_logits_match_timm(tmp_path, architecture):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    tensors = make_resnet_tensors(**ARCHITECTURES[architecture])
    reference = timm.create_model(architecture, num_classes=5).eval()
    reference.load_state_dict({name: torch.from_numpy(array) for name, array in tensors.items()})
    expected = reference(torch.from_numpy(IMAGES).permute(0, 3, 1, 2)).detach().numpy()
    module, variables = jd.pretrained(write_weights(tensors, tmp_path))
    assert_trees_close(jax.jit(module.apply)(variables, IMAGES), expected, scaled_atol=2e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer4.1.bn2.bias": None}, "it has no layer4.1.bn2.bias"),
        ({"layer1.2.conv1.weight": np.ones(1)}, "it also has layer1.2.conv1.weight"),
        ({"conv1.weight": np.ones((64, 3, 3, 3))}, r"conv1.weight has the shape \(64, 3, 3, 3\)"),
        ({"layer1.0.conv3.weight": np.ones(1)}, "holds a resnet50. Set backbone.architecture=resnet50"),
    ],
)
def test_load_backbone_rejects_other_architecture(tmp_path, resnet18_tensors, changes, message):
    write_weights({name: array for name, array in (resnet18_tensors | changes).items() if array is not None}, tmp_path)
    with pytest.raises(jd.UserError, match=message):
        load_backbone_variables(jd.Backbone(str(tmp_path), "resnet18"), 3)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"must hold timm's model\.safetensors"),
        ({"model.safetensors": "truncated"}, "Cannot read the weights"),
        ({"config.json": '{"architecture": "resnetblur18"}'}, "holds a resnetblur18"),
    ],
)
def test_pretrained_rejects_directory_without_valid_weights(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(jd.UserError, match=message):
        jd.pretrained(tmp_path)


def test_pretrained_names_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(jd.UserError, match="extra 'pretrained'"):
        jd.pretrained(tmp_path)
