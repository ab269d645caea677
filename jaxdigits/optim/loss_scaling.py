"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

_INITIAL_SCALE, _MAX_SCALE = 2.0**15, 2.0**24
_GROWTH_INTERVAL = 2000  # steps with finite gradients


class LossScaleState(NamedTuple):
    scale: Array
    finite_step_count: Array
    inner_state: optax.OptState


def with_loss_scaling(inner: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """Skip an update whose gradients are not finite and halve the scale, and double it after a run of finite ones.

    At a scale of 1 nothing is skipped, so that real divergence shows. Unlike `optax.apply_if_finite`, this has no
    conditional, for which a GPU would wait on the host.
    """

    def init(params: Any) -> LossScaleState:
        return LossScaleState(jnp.float32(_INITIAL_SCALE), jnp.int32(0), inner.init(params))

    def update(gradients: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, LossScaleState]:
        is_finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients)]).all()
        applied = inner.update(gradients, state.inner_state, params, **extra_args)
        skipped = optax.tree.zeros_like(applied[0]), state.inner_state
        updates, inner_state = optax.tree.where(is_finite | (state.scale <= 1), applied, skipped)
        count = jnp.where(is_finite, state.finite_step_count + 1, 0)
        scale = state.scale * jnp.where(is_finite, jnp.where(count == _GROWTH_INTERVAL, 2, 1), 0.5)
        return updates, LossScaleState(jnp.clip(scale, 1, _MAX_SCALE), count % _GROWTH_INTERVAL, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def scale_backward_pass(compute_loss: Callable[[Any], tuple[Array, Any]], opt_state: Any) -> Callable[[Any], Any]:
    """If `opt_state` has a loss scale, multiply the gradients inside `compute_loss` by it. Its own are unchanged."""
    if not isinstance(opt_state, LossScaleState):
        return compute_loss

    def compute_scaled_loss(params: Any) -> tuple[Array, Any]:
        loss, auxiliary = compute_loss(_scale_gradient(params, 1 / opt_state.scale))
        return _scale_gradient(loss, opt_state.scale), auxiliary

    return compute_scaled_loss


@jax.custom_jvp
def _scale_gradient(tree: Any, scale: Array) -> Any:
    """Like `optax.scale_gradient`, but for a traced `scale`."""
    return tree


_scale_gradient.defjvp(lambda primals, tangents: (primals[0], optax.tree.scale(primals[1], tangents[0])))
