import json
import os
import subprocess
import sys

import jax
import pytest

from jaxdigits.distributed import accelerators
from jaxdigits.distributed.diagnostics import diagnose

CPU_ONLY = {"jax": "0.11.1", "jaxlib": "0.11.1"}
CUDA, TPU = CPU_ONLY | {"jax-cuda12-plugin": "0.11.1"}, CPU_ONLY | {"libtpu": "0.0.21"}
CUDA13 = CPU_ONLY | {"jax-cuda13-plugin": "0.11.1"}


@pytest.fixture
def mock_nvidia_smi(tmp_path, monkeypatch):
    """Return a function that makes PATH hold only an nvidia-smi with the given output, on Linux."""

    def install_script(output, exit_status=0):
        script = tmp_path / "nvidia-smi"
        script.write_text(f"#!/bin/sh\necho '{output}'\nexit {exit_status}\n")
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(sys, "platform", "linux")

    return install_script


@pytest.mark.parametrize(
    ("output", "versions", "expected"),
    [
        ("7.5, 580.82.07", CPU_ONLY, 'pip install "jax[cuda13]"'),
        ("12.0, 610.57.04", CPU_ONLY, 'pip install "jax[cuda13]"'),
        ("7.5, 575.57.08", CPU_ONLY, 'pip install "jax[cuda12]"'),
        ("7.0, 580.82.07", CPU_ONLY, 'pip install "jax[cuda12]"'),
        ("5.2, 525.60.13", CPU_ONLY, 'pip install "jax[cuda12]"'),
        ("12.0, 580.82.07\n6.1, 580.82.07", CPU_ONLY, 'pip install "jax[cuda12]"'),
        ("6.0, 580.82.07", CUDA13, 'pip uninstall jax-cuda13-plugin jax-cuda13-pjrt, then pip install "jax[cuda12]"'),
        ("9.0, 550.54.15", CUDA | CUDA13, "pip uninstall jax-cuda13-plugin"),
        ("9.0, 580.82.07", CUDA13, "LD_LIBRARY_PATH"),
        ("8.0, 520.61.05", CPU_ONLY, "update the NVIDIA driver"),
        ("5.0, 580.82.07", CPU_ONLY, "requires compute capability 5.2"),
        ("[N/A], 580.82.07", CPU_ONLY, "nvidia-smi reports no GPU"),
    ],
)
def test_hints_select_cuda_version_by_compute_capability_and_driver(output, versions, expected, mock_nvidia_smi):
    mock_nvidia_smi(output)
    (hint,) = accelerators.generate_hints("cpu", {"gpu"}, versions, {})
    assert expected in hint


def test_query_cuda_spec_returns_none_when_nvidia_smi_fails(mock_nvidia_smi):
    mock_nvidia_smi("7.5, 580.82.07", exit_status=9)
    assert accelerators.query_cuda_spec() is None


def test_hints_name_wsl_instead_of_a_plugin_on_windows(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        (hint,) = accelerators.generate_hints("cpu", {"gpu"}, CPU_ONLY, {})
    assert "WSL 2" in hint
    assert "jax[cuda" not in hint


@pytest.mark.parametrize(
    ("platform", "hardware", "versions", "environment", "expected"),
    [
        ("cpu", {"gpu"}, CPU_ONLY, {}, "jax[cuda13]"),
        ("cpu", {"gpu"}, CUDA, {}, "LD_LIBRARY_PATH"),
        ("cpu", {"gpu"}, CUDA, {"CUDA_VISIBLE_DEVICES": ""}, "hides every GPU"),
        ("cpu", {"gpu"}, CUDA, {"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS=cpu"),
        ("gpu", {"gpu"}, CUDA | {"jaxlib": "0.12.2"}, {}, "0.11.1 does not match jaxlib 0.12.2"),
        ("cpu", {"tpu"}, CPU_ONLY, {}, "jax[tpu]"),
        ("cpu", {"tpu"}, TPU, {}, "Only one process"),
        (None, {"tpu"}, TPU, {"JAX_PLATFORMS": "tpu"}, "Only one process"),
        (None, set(), CPU_ONLY, {"JAX_PLATFORMS": "tpu"}, "JAX_PLATFORMS=tpu"),
        ("cpu", set(), CPU_ONLY, {"COLAB_RELEASE_TAG": "x"}, "Change runtime type"),
    ],
)
def test_hints_identify_common_setup_error(platform, hardware, versions, environment, expected, mock_nvidia_smi):
    mock_nvidia_smi("9.0, 580.82.07")
    (hint,) = accelerators.generate_hints(platform, hardware, versions, environment)
    assert expected in hint


@pytest.mark.parametrize(
    ("platform", "hardware", "versions"), [("cpu", set(), CPU_ONLY), ("gpu", {"gpu"}, CUDA), ("tpu", {"tpu"}, TPU)]
)
def test_hints_empty_for_valid_setup(platform, hardware, versions):
    assert list(accelerators.generate_hints(platform, hardware, versions, {"JAX_PLATFORMS": platform})) == []


@pytest.mark.parametrize(
    ("vendor", "device_class", "expected"),
    [("0x1ae0", "0xff0000", {"tpu"}), ("0x1ae0", "0x020000", set()), ("0x8086", "0xff0000", set())],
    ids=["TPU", "Google network device", "other vendor"],
)
def test_detect_accelerators_identifies_tpu_by_pci_id(vendor, device_class, expected, tmp_path, monkeypatch):
    (device := tmp_path / "0000:00:04.0").mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{device_class}\n")
    monkeypatch.setattr(accelerators, "_PCI_DEVICES", tmp_path)
    assert accelerators.detect_accelerators() - {"gpu"} == expected


def test_diagnose_lists_devices_and_versions():
    diagnosis = diagnose()
    assert (diagnosis["platform"], len(diagnosis["devices"])) == (jax.default_backend(), jax.device_count())
    assert diagnosis["hosts"] == 1
    assert {"jax", "jaxlib", "flax"} <= diagnosis["versions"].keys()
    assert not any("flax" in hint for hint in diagnosis["advice"])


def test_devices_command_reports_backend_initialization_failure():
    command = [sys.executable, "-m", "jaxdigits", "devices", "--json"]
    diagnosis = json.loads(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "rocm"}))
    assert (diagnosis["platform"], diagnosis["devices"]) == (None, [])
    assert "cannot use the rocm platform" in diagnosis["advice"][0]
    assert "jaxdigits devices" not in diagnosis["advice"][0]
    assert not any("flax" in hint for hint in diagnosis["advice"])


@pytest.mark.parametrize(
    "linen_source",
    ["from jax import removed_function", "import jax\ndef Dense(features): return jax.removed_function"],
    ids=["fails on import", "fails on use"],
)
def test_devices_command_names_fix_for_incompatible_flax(linen_source, tmp_path):
    (package := tmp_path / "flax").mkdir()
    (package / "__init__.py").touch()
    (package / "linen.py").write_text(linen_source)
    python_path = os.pathsep.join([str(tmp_path), *sys.path])
    command = [sys.executable, "-m", "jaxdigits", "devices", "--json"]
    diagnosis = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": python_path}))
    assert diagnosis["devices"]
    assert "removed_function" in diagnosis["advice"][0]
    assert f'pip install --upgrade flax "jax=={jax.__version__}"' in diagnosis["advice"][0]
