"""Checks the tables and outputs that restate the code."""

import re

import jaxdigits as jd
from tests.docs.pages import REPOSITORY_ROOT, read_code_blocks


def test_classic_architecture_table_matches_named_recipes():
    text = (REPOSITORY_ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    section = text.partition("## Classic architectures")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `([\w-]+)` \| (?:None|`(.+?)`) \|", section, re.MULTILINE)
    assert len(rows) == 11
    layer_classes = {name: getattr(jd, name) for name in ("BatchNorm", "Conv", "Dense", "Dropout", "Flatten", "Pool")}
    documented = {name: eval(f"[{layers}]", layer_classes) for name, layers in rows}
    assert documented == {name: list(jd.RECIPES[name].model) for name in documented}


def test_tutorial_shows_current_dataset_and_summary_output():
    outputs = [block.code.strip() for block in read_code_blocks(REPOSITORY_ROOT / "docs/tutorial.md")]
    assert str(jd.load_data("mnist-sample")) in outputs
    assert str(jd.summary("mnist-fast")).strip() in outputs
