"""Runs the documented examples unchanged, with smaller data, named recipes and ResNets."""

import shlex
import shutil
import socket
from pathlib import Path

import jax
import pytest

import jaxdigits as jd
from jaxdigits.cli import app
from jaxdigits.models import resnet
from tests.docs.pages import read_code_blocks

LANGUAGES = {"python", "sh", "toml", "pycon", "json", "mermaid", "text", ""}


def shrink_recipe(recipe):
    """Compilation dominates the cost, so the image recipes share one small model and optimizer."""
    changes = {"steps": 2, "validate_every": None} if recipe.steps else {"epochs": 1}
    if len(recipe.usual_shape) == 3 and not recipe.backbone:
        changes |= {"model": [jd.Conv(2, 1, 4)], "augment": None, "optimizer": "adam"}
    return recipe.replace(changes, image_size=recipe.image_size and (28, 28)).with_explicit_settings(())


@pytest.fixture(autouse=True)
def docs_environment(example_data_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_data_directory, tmp_path / "work"))
    for name, recipe in jd.RECIPES.items():
        monkeypatch.setitem(jd.RECIPES, name, shrink_recipe(recipe))
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("An example uses the network."))
    monkeypatch.setattr(resnet, "_BLOCKS_PER_STAGE", {"resnet18": (1,), "resnet50": (1,)})
    first_device = jax.devices()[:1]  # a study compiles again for each device
    monkeypatch.setattr(jax, "devices", lambda platform=None: first_device)
    resnet.build_resnet.cache_clear()
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    resnet.build_resnet.cache_clear()


def run_commands(code):
    for line in code.replace("\\\n", " ").splitlines():
        arguments = shlex.split(line.removeprefix("./dev "), comments=True)
        if arguments and arguments != ["pytest"]:  # which is already running
            assert arguments[0] == "jaxdigits", f"Mark this block with <!-- not run: REASON -->: {line}"
            assert not app(arguments[1:], standalone_mode=False), line


def test_examples_run(page):
    blocks = [block for block in read_code_blocks(page) if block.is_runnable]
    assert {block.language for block in blocks} <= LANGUAGES
    for block in blocks:
        if block.language == "toml":
            Path("mine.toml").write_text(block.code)
            jd.recipe("mine.toml")
    namespace = {"__name__": "__main__", "jd": jd}
    for block in blocks:
        if block.language == "python":
            exec(compile("\n" * block.line_offset + block.code, page, "exec"), namespace)  # tracebacks cite the page
        elif block.language == "sh":
            run_commands(block.code)
