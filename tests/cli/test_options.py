import jaxdigits as jd
from jaxdigits.cli.options import parse_settings


def test_parse_settings_reads_numbers_lists_strings_and_none():
    lines = ["optimizer.learning_rate=.5", "optimizer=sgd", "image_size=[8, 9]", "keep_best=False", "scaling=none"]
    recipe = jd.recipe("cats-dogs").replace(parse_settings([*lines, "augment=none", "model.0.activation=none"]))
    assert (recipe.optimizer, recipe.image_size, recipe.keep_best) == (jd.Optimizer("sgd", 0.5), (8, 9), False)
    assert (recipe.scaling, recipe.augment, recipe.model[0].activation) == ("none", jd.Augment(), "none")
