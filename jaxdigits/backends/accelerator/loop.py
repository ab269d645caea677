"""A loop of static length whose carry keeps its small arrays in one buffer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree


def run_static_loop[T](trip_count: int, body: Callable[[Array, T], T], carry: T) -> T:
    """Compute `lax.fori_loop(0, trip_count, body, carry)` with fewer kernels.

    A small network is bound by kernel launches, and XLA updates each bias, moment, statistic and counter with a kernel
    of its own. When those arrays are slices of one buffer, their updates fuse.
    """
    leaves, structure = jax.tree.flatten(carry)
    is_packed = [leaf.ndim <= 1 and leaf.dtype == jnp.float32 for leaf in leaves]
    _, unravel = ravel_pytree([leaf if packed else None for leaf, packed in zip(leaves, is_packed, strict=True)])

    def pack(carry: T) -> tuple[Array, list[Any]]:
        pairs = list(zip(jax.tree.leaves(carry), is_packed, strict=True))
        return ravel_pytree([leaf for leaf, packed in pairs if packed])[0], [
            None if packed else leaf for leaf, packed in pairs
        ]

    def unpack(buffer: Array, others: list[Any]) -> T:
        pairs = zip(unravel(buffer), others, strict=True)
        return jax.tree.unflatten(structure, [other if small is None else small for small, other in pairs])

    return unpack(*lax.fori_loop(0, trip_count, lambda index, packed: pack(body(index, unpack(*packed))), pack(carry)))
