"""The declared dependencies, against Colab's versions and each supported Python. `.ci/run` does the real installs."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def get_requirements(python_version):
    """Return the requirements of jaxdigits and all its extras that apply on `python_version`."""
    lines = [*PROJECT["dependencies"], *(line for extra in PROJECT["optional-dependencies"].values() for line in extra)]
    requirements = map(Requirement, lines)
    return [
        item for item in requirements if not item.marker or item.marker.evaluate({"python_version": python_version})
    ]


def read_pins(path):
    """Return the pinned version of each package in a requirements file."""
    lines = (line.partition(";")[0].strip() for line in path.read_text().splitlines() if not line.startswith("#"))
    return dict(line.split("==") for line in lines)


def find_unsatisfied_requirements(pins, requirements):
    return {item.name for item in requirements if item.name in pins and pins[item.name] not in item.specifier}


def test_requirements_replace_only_flax_on_colab():
    assert find_unsatisfied_requirements(read_pins(ROOT / ".ci/colab.txt"), get_requirements("3.13")) == {"flax"}


def test_lock_file_satisfies_default_dependencies():
    pins, requirements = read_pins(ROOT / "requirements.lock"), list(map(Requirement, PROJECT["dependencies"]))
    assert {item.name for item in requirements} <= pins.keys()
    assert not find_unsatisfied_requirements(pins, requirements)


@pytest.mark.parametrize("package", ["onnxruntime", "tensorflow", "tensorflow-datasets"])
def test_markers_exclude_package_only_on_python_without_builds(package):
    versions = ["3.12", "3.13", "3.14", "3.15"]
    included = [version for version in versions if any(item.name == package for item in get_requirements(version))]
    assert included == ["3.12", "3.13", "3.14"]
