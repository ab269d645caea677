"""The report of `jaxdigits devices`. It must work when JAX's backend or Flax fails to initialize."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from jaxdigits.distributed.accelerators import detect_accelerators, generate_hints, get_package_versions
from jaxdigits.distributed.devices import DIAGNOSTICS_HINT, count_cores, get_devices
from jaxdigits.errors import UserError


def diagnose() -> dict[str, Any]:
    """Return the devices, the package versions and a fix for each setup error, as JSON data."""
    try:
        devices, errors = get_devices(warn_on_fallback=False), []
    except UserError as error:
        devices, errors = [], [str(error).removesuffix(f" {DIAGNOSTICS_HINT}")]
    platform, versions = devices[0].platform if devices else None, get_package_versions()
    if flax_error := _probe_flax():
        mismatch = f"flax {versions.get('flax', '(not installed)')} does not run with jax {jax.__version__}"
        command = f'pip install --upgrade flax "jax=={jax.__version__}"'
        errors.append(f"{mismatch} ({flax_error}). Run: {command}. In a notebook, then restart the runtime.")
    return {
        "platform": platform,
        "devices": [{"id": device.id, "kind": device.device_kind, "host": device.process_index} for device in devices],
        "hosts": jax.process_count() if devices else None,
        "cores": count_cores(),
        "versions": versions,
        "advice": [*errors, *generate_hints(platform, detect_accelerators(), versions, os.environ)],
    }


def _probe_flax() -> str | None:
    """Trace a Flax layer's initialization, which needs no backend. Return the error's first line, or None.

    Flax declares no upper bound on JAX, so package metadata cannot reveal a mismatch.
    """
    try:
        import flax.linen as nn

        jax.eval_shape(lambda: nn.Dense(1).init(jax.random.key(0), jnp.zeros(1)))
    except Exception as error:  # a mismatch can raise any type
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None
