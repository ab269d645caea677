from dataclasses import fields

import flax.linen as nn
import optax
import pytest

import jaxdigits as jd
from jaxdigits import Augment, Conv, Dense, Optimizer, Schedule
from jaxdigits.recipes.config import AllRecipeSettings


def test_all_recipe_settings_has_exactly_the_recipe_fields():
    assert AllRecipeSettings.__optional_keys__ == {field.name for field in fields(jd.Recipe)}
    assert not AllRecipeSettings.__required_keys__


def test_replace_changes_only_named_nested_settings():
    recipe = jd.Recipe(model=(Conv(4, 5), Dense(3)), augment=Augment(shift=0.1))
    assert recipe.replace({"model.0.filters": 8, "optimizer.learning_rate": 0.5}, augment={"zoom": 0.2}) == jd.Recipe(
        model=(Conv(8, 5), Dense(3)), optimizer=Optimizer(learning_rate=0.5), augment=Augment(shift=0.1, zoom=0.2)
    )


def test_replace_epochs_clears_steps():
    assert jd.recipe("cats-dogs", epochs=2).steps is None


@pytest.mark.parametrize("change", [{"optimizer": "adam"}, {"optimizer.name": "adam"}, {"optimizer": {"name": "adam"}}])
def test_replace_optimizer_name_resets_learning_rate(change):
    assert jd.Recipe(optimizer=Optimizer("adadelta", 1.0)).replace(change).optimizer == Optimizer("adam", 1e-3)


def test_replace_applies_optimizer_name_before_its_options():
    assert jd.Recipe().replace({"optimizer.learning_rate": 0.3, "optimizer": "sgd"}).optimizer == Optimizer("sgd", 0.3)


def test_replace_with_same_optimizer_name_keeps_options():
    recipe = jd.Recipe(optimizer=Optimizer("sgd", 0.3))
    assert recipe.replace(optimizer="sgd") == recipe


def test_replace_with_optax_transformation_resets_schedule_unless_given():
    recipe, transformation = jd.Recipe(schedule=Schedule("exponential", decay=0.7)), optax.lion(1e-4)
    assert recipe.replace(optimizer=transformation).schedule == Schedule("constant")
    assert recipe.replace(schedule="cosine", optimizer=transformation).replace(epochs=2).schedule == Schedule("cosine")


def test_replace_optax_transformation_with_named_optimizer():
    assert jd.Recipe(optimizer=optax.lion(1e-4)).replace(optimizer="sgd").optimizer == Optimizer("sgd")


def test_backbone_selects_imagenet_scaling_unless_scaling_is_given():
    assert jd.Recipe(backbone=jd.Backbone()).scaling == jd.Recipe().replace(backbone="resnet18").scaling == "imagenet"
    assert jd.Recipe(scaling="unit").replace(backbone="resnet18").scaling == "unit"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"learning_rate": 0.1}, "Did you mean 'optimizer.learning_rate'"),
        ({"optimizer.lerning_rate": 0.1}, "Did you mean 'optimizer.learning_rate'"),
        ({"optimizer": "adamm"}, "optimizer.name='adamm'.*'adam'"),
        ({"optimizer": optax.adam}, "optimizer="),
        ({"optimizer.learning_rate": float("nan")}, "optimizer.learning_rate=nan"),
        ({"optimizer.momentum": 0.9}, "no effect with optimizer=adam.*rmsprop or sgd"),
        ({"schedule.patience": 1}, "no effect with schedule=constant.*plateau"),
        ({"batch_size": 0}, "batch_size=0"),
        ({"epochs": 1.5}, "epochs=1.5"),
        ({"validation": 20}, "validation=20"),
        ({"augment.shift": 4}, "augment.shift=4"),
        ({"model": [Conv(0)]}, "filters=0"),
        ({"model": [jd.Dropout(1)]}, "rate=1"),
        ({"model": [Dense(3, "swish")]}, "activation='swish'"),
        ({"model": [{"kind": "lstm"}]}, "lstm"),
        ({"model": nn.Dense}, "class Dense. Pass an instance"),
        ({"model.3.units": 2}, "there is no '3'"),
    ],
)
def test_replace_names_invalid_setting(change, message):
    with pytest.raises(jd.UserError, match=message):
        jd.Recipe().replace(change)


def test_replace_with_optax_schedule_keeps_given_warmup_steps():
    function = optax.constant_schedule(0.1)
    recipe = jd.Recipe(schedule=Schedule("exponential", 0.5)).replace({"schedule.warmup_steps": 5}, schedule=function)
    assert recipe.schedule == Schedule("custom", warmup_steps=5, function=function)
