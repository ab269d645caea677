import pytest

import jaxdigits as jd
from jaxdigits.models.resnet import build_resnet


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "resnet50"},
        {"backbone": "timm/resnet50.a1_in1k"},
        {"backbone.weights": "resnet18-and-more/ResNet50"},
        {"backbone": {"weights": "weights", "architecture": "resnet50"}},
    ],
)
def test_backbone_infers_architecture_without_reading_weights(settings):
    assert jd.recipe("photos-transfer", **settings).backbone.layers == build_resnet("resnet50")


@pytest.mark.parametrize(("architecture", "expected"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_resnet_has_published_parameter_count(architecture, expected):
    recipe = jd.Recipe(usual_shape=(224, 224, 3), usual_classes=1000)
    assert jd.summary(recipe.replace(backbone=architecture)).parameters == expected
