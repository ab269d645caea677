"""The gradient all-reduce of data-parallel training."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import DictKey


def all_reduced_value_and_grad(
    function: Callable[..., Any], axis_name: str | None, preaveraged_layers: Collection[str] = ()
) -> Callable[[Any], Any]:
    """Like `jax.value_and_grad(function, has_aux=True)`, but averaged over the devices of `axis_name`.

    Args:
        function: Maps the parameters to `loss, (metrics, model_state)`. The model state is not averaged.
        axis_name: The mapped axis, or None on one device.
        preaveraged_layers: The layers whose kernel gradient the backend has already averaged.
    """
    value_and_grad = jax.value_and_grad(function, has_aux=True)
    if axis_name is None:
        return value_and_grad
    skipped_paths = {(DictKey(name), DictKey("kernel")) for name in preaveraged_layers}

    def compute(params: Any) -> Any:
        # `shard_map` would all-reduce the gradient of each replicated leaf separately, so make them device-varying.
        local_params = jax.tree.map(lambda leaf: jnp.where(lax.axis_index(axis_name) >= 0, leaf, leaf), params)
        (loss, (metrics, model_state)), gradients = value_and_grad(local_params)
        pending = jax.tree.map_with_path(lambda path, leaf: None if path in skipped_paths else leaf, gradients)
        buffer, unflatten = ravel_pytree((pending, loss, metrics))  # each collective is a barrier, so use one
        averaged, loss, metrics = unflatten(lax.pmean(buffer, axis_name))
        gradients = jax.tree.map(lambda local, mean: local if mean is None else mean, gradients, averaged)
        return (loss, (metrics, model_state)), gradients

    return compute
