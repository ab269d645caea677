import pytest

import jaxdigits as jd
from tests.support.command_line import get_output


def test_inspect_describes_each_split():
    splits = get_output("inspect kaggle --json")["splits"]
    train, test = splits["train"], splits["test"]
    assert (train["examples"], len(train["classes"]), test["shape"]) == (100, 4, [4, 4, 1])
    assert train["fingerprint"] == get_output("inspect named.npz --keys a,b --json")["splits"]["all"]["fingerprint"]


def test_summary_takes_shape_and_classes_from_data():
    assert get_output("summary mnist-linear --data named.npz --keys a,b --json")["parameters"] == 17 * 4


def test_recipes_lists_each_named_recipe():
    assert [line.split()[0] for line in get_output("recipes").splitlines()] == ["recipe", *jd.RECIPES]
    assert list(get_output("recipes --json")["recipes"]) == list(jd.RECIPES)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("inspect kaggle", "train: 100 examples of shape 4x4x1"), ("summary mnist-linear", "7,850"), ("devices", "CPU")],
)
def test_command_prints_text(arguments, expected):
    assert expected in get_output(arguments)
