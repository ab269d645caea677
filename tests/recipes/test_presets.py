import json

import pytest

import jaxdigits as jd


@pytest.mark.parametrize("name", jd.RECIPES)
def test_named_recipe_round_trips_through_json(name):
    assert jd.Recipe().replace(json.loads(json.dumps(jd.recipe(name).to_dict()))) == jd.RECIPES[name]


def test_toml_recipe_overrides_its_base(tmp_path):
    path = tmp_path / "experiment.toml"
    path.write_text(
        'base = "points-mlp"\nepochs = 4\nmodel = [{kind = "conv", filters = 2}, {kind = "pool"}]\n'
        "[optimizer]\nmomentum = 0.5\n"
    )
    changes = {"name": "experiment", "epochs": 4, "model": (jd.Conv(2), jd.Pool()), "optimizer.momentum": 0.5}
    assert jd.recipe(path) == jd.recipe("points-mlp").replace(changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "No such file"), ("epochs =", "line 1|end of document"), ("epoch = 1", "'epochs'"), ("\n", "no settings")],
)
def test_recipe_names_invalid_toml_file(tmp_path, text, message):
    if text:
        (tmp_path / "experiment.toml").write_text(text)
    with pytest.raises(jd.UserError, match=f"experiment.toml.*({message})"):
        jd.recipe(tmp_path / "experiment.toml")
