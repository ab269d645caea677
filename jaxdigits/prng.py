"""A counter-based PRNG: each value is a hash of a uint32 seed and an index.

A value depends on its index in the global batch, not on the device or chunk that computes it. The hash is a few
integer operations that fuse into their consumer, whereas Threefry would cost a small CNN as much as its convolutions.
"""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


@jax.jit
def fold_in(seed: Array, index: ArrayLike) -> Array:
    """Derive a uint32 seed for each `index`. The arguments broadcast."""
    return _hash_bits(seed ^ _hash_bits(jnp.asarray(index).astype(jnp.uint32) + np.uint32(0x9E3779B9)))


def uniform(seed: Array, index: ArrayLike) -> Array:
    """Sample a float32 in [0, 1) for each `index`. The arguments broadcast."""
    return (fold_in(seed, index) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def sample_symmetric(seed: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Sample an array of `shape` in [-1, 1) for each `seed`, which broadcasts against `shape`."""
    return 2 * uniform(jnp.uint32(seed), jnp.arange(np.prod(shape, dtype=int)).reshape(shape)) - 1


def key_to_seed(key: Array) -> Array:
    """Hash a JAX key, typed or raw, to a uint32 seed."""
    return reduce(fold_in, jax.random.key_data(key), jnp.uint32(0))


def unwrap_keys(tree: Any) -> Any:
    """Replace the typed PRNG keys in `tree` by their raw data, which NumPy can hold."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def wrap_keys(tree: Any, like: Any) -> Any:
    """Invert `unwrap_keys(like)`."""

    def wrap(leaf: Any, template: Any) -> Any:
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(template)) if _is_key(template) else leaf

    return jax.tree.map(wrap, tree, like)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _hash_bits(bits: Array) -> Array:
    """Apply a uint32 bijection with full avalanche, using the constants of Chris Wellons's lowbias32."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)
