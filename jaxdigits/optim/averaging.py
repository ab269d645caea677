"""Weight averaging: an exponential moving average (EMA), and the average that a schedule-free optimizer keeps."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array


def update_ema(ema: Any, latest: Any, step: Array, fraction: float) -> Any:
    """Update an EMA that spans about `fraction` of the steps so far. Leaves that are not floats take `latest`."""
    weight = 1 / (1 + fraction * step)

    def update_leaf(old: Array, new: Array) -> Array:
        return (old + weight * (new - old)).astype(new.dtype) if jnp.issubdtype(new.dtype, jnp.floating) else new

    return jax.tree.map(update_leaf, ema, latest)


def get_evaluation_params(params: Any, opt_state: optax.OptState) -> Any:
    """Return `params`, or for a schedule-free optimizer the averaged parameters that it is meant to be evaluated at."""

    def is_schedule_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    for state in filter(is_schedule_free, jax.tree.leaves(opt_state, is_leaf=is_schedule_free)):
        # Under `optax.masked` or `optax.partition`, the state covers only some leaves.
        covered = jax.tree.map(lambda p, z: z if isinstance(z, optax.MaskedNode) else p, params, state.z)
        averaged = optax.contrib.schedule_free_eval_params(state, covered)
        params = jax.tree.map(lambda p, a: p if isinstance(a, optax.MaskedNode) else a, params, averaged)
    return params
