"""Process-wide JAX configuration, and the selection of devices for a run.

Importing this module must not import Flax: `jaxdigits devices` uses it to diagnose a Flax that fails to import.
"""

import os
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import psutil
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.sharding import Mesh

from jaxdigits.distributed.accelerators import detect_accelerators, generate_hints, get_package_versions
from jaxdigits.distributed.sharding import make_mesh
from jaxdigits.errors import UserError, log
from jaxdigits.utils.filesystem import get_cache_directory

if TYPE_CHECKING:
    from jaxdigits.models.protocol import Model

DIAGNOSTICS_HINT = "Run `jaxdigits devices`."

_MIN_CPU_SHARD_SIZE = 8  # with fewer examples, a core's matmuls are too small to amortize the all-reduce
_MAX_CPU_DEVICES = 16
# For each option of the compilation cache: JAX's default, and the value that `setup` replaces it with.
_CACHE_OPTIONS = {
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.05),
    "jax_compilation_cache_max_size": (-1, 2**28),  # JAX lists the whole directory for each entry that it adds
}

_process = SimpleNamespace(is_set_up=False, chose_cpu_devices=False)


def setup(*, compilation_cache: bool = True) -> None:
    """Create one JAX CPU device per core, and enable JAX's persistent compilation cache.

    Call it before anything initializes JAX's backend; otherwise it logs a warning on a CPU. The first `fit` calls it.
    It never overrides a device count or a compilation cache option that you set, and later calls have no effect.

    Args:
        compilation_cache: Whether to enable the cache, in `JAXDIGITS_CACHE` or else the user's cache directory.
    """
    if _process.is_set_up:
        return
    _process.is_set_up = True
    if compilation_cache and jax.config.values["jax_compilation_cache_dir"] is None:
        _enable_compilation_cache()
    is_count_set = jax.config.values["jax_num_cpu_devices"] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    if is_count_set or count_cores() == 1:
        return
    try:
        jax.config.update("jax_num_cpu_devices", min(count_cores(), _MAX_CPU_DEVICES))
        _process.chose_cpu_devices = True
    except RuntimeError:
        if jax.default_backend() == "cpu":
            log.warning("JAX is already initialized, so CPU training will be slower. Call jaxdigits.setup() first.")


def count_cores() -> int:
    """Return the number of physical cores, limited by this process's CPU affinity and its container's CPU quota."""
    import joblib  # sets an environment variable on import, which importing jaxdigits must not do

    max_count = joblib.cpu_count()
    return min(max_count, psutil.cpu_count(logical=False) or max_count)


def get_devices(platform: str | None = None, *, warn_on_fallback: bool = True) -> list[Any]:
    """Return the devices of `platform`, or of JAX's default backend. Raises `UserError` if it is unavailable."""
    setup()
    requested = platform or jax.config.values["jax_platforms"]
    try:
        devices = jax.devices(platform)
    except (RuntimeError, AssertionError) as error:  # JAX asserts if JAX_PLATFORMS names only absent GPUs
        reason = str(error).partition("\n")[0].rstrip(". ") or "no such device"
        raise UserError(f"JAX cannot use the {requested or 'default'} platform: {reason}. {DIAGNOSTICS_HINT}") from None
    if warn_on_fallback and not requested and devices[0].platform == "cpu":
        _warn_about_unused_accelerators()
    return devices


def choose_mesh(
    devices: list[Any], batch_size: int, model: "Model", count: int | None = None, *, training: bool = True
) -> Mesh:
    """Use at most `count` of `devices`: by default as many as divide `batch_size`, and equally many on each host."""
    host_count = jax.process_count()
    if host_count > 1 and not jax.distributed.is_initialized():
        raise UserError(f"Call jax.distributed.initialize() on each of the {host_count} hosts before using jaxdigits.")
    if count is not None and not host_count <= count <= len(devices):
        raise UserError(f"Cannot use {count} devices: choose from {host_count} to {len(devices)}. {DIAGNOSTICS_HINT}")
    by_host = [[device for device in devices if device.process_index == host] for host in range(host_count)]
    max_count = min(count or len(devices), host_count * min(map(len, by_host)))
    is_automatic = count is None and devices[0].platform == "cpu" and _process.chose_cpu_devices
    if is_automatic:
        # XLA parallelizes a dense network's few large matmuls well, so more devices would only add all-reduces.
        max_count = max(host_count, min(max_count, batch_size // _MIN_CPU_SHARD_SIZE) if model.has_convolution else 1)
    can_pad = not training or (is_automatic and model.supports_shard_map)  # so that no core idles
    size = max((n for n in range(host_count, max_count + 1, host_count) if batch_size % n == 0 or can_pad), default=0)
    if not size:
        raise UserError(f"batch_size={batch_size} must be a multiple of the number of hosts, {host_count}.")
    if size < max_count and not is_automatic and jax.process_index() == 0:
        log.warning(f"Using {size} of {max_count} devices. To use all, set batch_size to a multiple of {max_count}.")
    return make_mesh([device for local in by_host for device in local[: size // host_count]])


@cache  # once per process
def _warn_about_unused_accelerators() -> None:
    """JAX falls back to the CPU when an accelerator fails to initialize."""
    if hardware := detect_accelerators():
        hints = generate_hints("cpu", hardware, get_package_versions(), os.environ)
        log.warning("JAX is using the CPU, not the %s. %s", " or ".join(sorted(hardware)).upper(), " ".join(hints))


def _enable_compilation_cache() -> None:
    directory = get_cache_directory("compiled")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("The compilation cache is disabled: cannot create %s (%s).", directory, error.strerror)
        return
    jax.config.update("jax_compilation_cache_dir", str(directory))
    for option, (jax_default, value) in _CACHE_OPTIONS.items():
        if option.upper() not in os.environ and jax.config.values[option] == jax_default:
            jax.config.update(option, value)
    reset_cache()  # JAX reads these options once, and may have done so already
