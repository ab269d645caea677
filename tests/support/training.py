"""`jaxdigits.fit` with the defaults that tests share, and an initializer for their custom models."""

import math

import jax.numpy as jnp

import jaxdigits as jd
from jaxdigits import prng


def fit(recipe, data, *, devices=1, progress=False, **options):
    """Train on one device and without a progress bar, unless the arguments say otherwise."""
    return jd.fit(recipe, data, devices=devices, progress=progress, **options)


def init_kernel(key, shape, dtype="f4"):
    """Sample values in [-1, 1). This compiles much faster than JAX's initializers."""
    return (2 * prng.uniform(prng.key_to_seed(key), jnp.arange(math.prod(shape)).reshape(shape)) - 1).astype(dtype)
