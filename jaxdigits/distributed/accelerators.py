"""Detecting the machine's accelerators, and the common reasons why JAX does not use them."""

import operator
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_JAX_PACKAGE_PREFIXES = ("jax", "libtpu", "flax", "optax", "orbax")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
# Google's vendor ID, with the device class "unassigned" or "accelerator". Its network and disk devices have others.
_TPU_PCI_IDS = {("0x1ae0", "0xff0000"), ("0x1ae0", "0x120000")}
_NVIDIA_SMI_COMMAND = ("nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader")


class CudaSpec(NamedTuple):
    """The properties that determine CUDA support: those of a machine, or the minimum for a CUDA version."""

    capability: float  # the compute capability
    driver: int  # the major version


# From JAX's installation guide, by the name of JAX's extra, in order of preference.
_MIN_CUDA_SPECS = {"cuda13": CudaSpec(7.5, 580), "cuda12": CudaSpec(5.2, 525)}


def detect_accelerators() -> set[str]:
    """Return the subset of {"gpu", "tpu"} that the machine has, whether or not JAX can use it."""
    ids = {tuple((path / key).read_text().strip() for key in ("vendor", "class")) for path in _PCI_DEVICES.glob("*")}
    return {kind for kind, found in (("gpu", shutil.which("nvidia-smi")), ("tpu", ids & _TPU_PCI_IDS)) if found}


def get_package_versions() -> dict[str, str]:
    """Return the installed versions of JAX, its plugins, Flax, Optax and Orbax."""
    names = ((package.name or "").lower().replace("_", "-") for package in metadata.distributions())
    return {name: metadata.version(name) for name in sorted(names) if name.startswith(_JAX_PACKAGE_PREFIXES)}


def query_cuda_spec() -> CudaSpec | None:
    """Return the driver version and the lowest compute capability of the GPUs, or None if nvidia-smi reports none."""
    try:
        output = subprocess.check_output(_NVIDIA_SMI_COMMAND, text=True, stderr=subprocess.DEVNULL, timeout=20)
        rows = (line.split(",") for line in output.splitlines())
        return min(CudaSpec(float(capability), int(driver.partition(".")[0])) for capability, driver in rows)
    except (OSError, subprocess.SubprocessError, ValueError):
        return None


def generate_hints(
    platform: str | None, hardware: set[str], versions: Mapping[str, str], environment: Mapping[str, str]
) -> Iterator[str]:
    """Yield a fix for each likely setup error.

    Args:
        platform: JAX's default backend, or None if it failed to initialize.
        hardware: The result of `detect_accelerators`.
        versions: The result of `get_package_versions`.
        environment: The environment variables.
    """
    plugins = {name: version for name, version in versions.items() if name.startswith("jax-cuda")}
    for name, version in plugins.items():
        if version != versions.get("jaxlib"):
            yield f"{name} {version} does not match jaxlib {versions.get('jaxlib')}. Install equal versions."
    if platform in ("gpu", "tpu"):
        return
    if (forced := environment.get("JAX_PLATFORMS")) and platform == ("cpu" if hardware else None):
        yield f"JAX_PLATFORMS={forced} selects the platform. Unset it to let JAX choose."
        return
    if "gpu" in hardware:
        if sys.platform != "linux":
            yield "JAX has CUDA plugins only for Linux. On Windows, install jaxdigits in WSL 2 to use the GPU."
        elif plugins and environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            yield "CUDA_VISIBLE_DEVICES hides every GPU. Unset it."
        else:
            yield _get_cuda_hint(query_cuda_spec(), versions)
    if "tpu" in hardware and any(name.startswith("libtpu") for name in versions):
        yield "The TPU failed to initialize. Only one process can use it at a time: stop the other, or restart."
    elif "tpu" in hardware:
        yield 'This machine has a TPU, but no libtpu: pip install "jax[tpu]".'
    if not hardware and "COLAB_RELEASE_TAG" in environment:
        yield "This Colab runtime has no accelerator. Choose one under Runtime > Change runtime type."


def _get_cuda_hint(spec: CudaSpec | None, packages: Collection[str]) -> str:
    """Return the most likely fix for a Linux machine with the installed `packages`, on which JAX uses no GPU."""
    oldest = _MIN_CUDA_SPECS["cuda12"]
    if spec is None:
        return f"nvidia-smi reports no GPU. Check that it runs, and that the driver is {oldest.driver} or later."
    machine = f"This machine has a GPU of compute capability {spec.capability} and driver {spec.driver}"
    if spec.capability < oldest.capability:
        return f"{machine}. JAX requires compute capability {oldest.capability} or higher, so use the CPU."
    supported = [extra for extra, minimum in _MIN_CUDA_SPECS.items() if all(map(operator.ge, spec, minimum))]
    if not supported:
        return f"{machine}. JAX requires driver {oldest.driver} or later: update the NVIDIA driver."
    installed = [extra for extra in _MIN_CUDA_SPECS if f"jax-{extra}-plugin" in packages]
    install_command = f'pip install "jax[{supported[0]}]"'
    if not installed:
        return f"{machine}, but JAX has no CUDA plugin: {install_command}."
    if (extra := installed[0]) not in supported:  # JAX loads the newest installed plugin
        uninstall_command = f"pip uninstall jax-{extra}-plugin jax-{extra}-pjrt"
        return f"{machine}, which {extra} does not support: {uninstall_command}, then {install_command}."
    return "The CUDA plugin failed to initialize. Unset LD_LIBRARY_PATH, which can override its CUDA libraries."
