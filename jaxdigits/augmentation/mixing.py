"""Mixup and CutMix. Each example is mixed with the next one of the global batch, whichever device holds that."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdigits import prng
from jaxdigits.distributed.sharding import BatchSharding


def gather_partners[T](tree: T, sharding: BatchSharding) -> T:
    """Return the partner of each local example in the arrays of `tree`. Padding is never a partner."""

    def gather(values: Array) -> Any:
        if not (axis_name := sharding.axis_name):
            return jnp.roll(values, -1, axis=0)
        real_count = lax.psum(jnp.count_nonzero(jnp.broadcast_to(sharding.example_weights, len(values))), axis_name)
        partner_indices = (sharding.get_example_indices(len(values)) + 1) % real_count
        return lax.all_gather(values, axis_name, tiled=True)[partner_indices]

    return jax.tree.map(gather, tree)


def mix_inputs(x: Array, partners: Array, seeds: Array, mixup: float, cutmix: float) -> tuple[Array, Array]:
    """Return the mixed inputs, and the (N,) fraction of each that comes from its partner.

    `mixup` and `cutmix` are the alphas of their Beta distributions. If both are positive, each applies to half of
    the examples.
    """
    expand = (slice(None), *[None] * (x.ndim - 1))
    masks = [sample_symmetric_beta(prng.fold_in(seeds, 0), mixup)[expand]] if mixup else []
    if cutmix:
        areas = sample_symmetric_beta(prng.fold_in(seeds, 1), cutmix)
        masks.append(sample_box_masks(prng.fold_in(seeds, 2), jnp.sqrt(areas), *x.shape[1:3]).astype(jnp.float32))
    mask = jnp.where(prng.uniform(seeds, 3)[expand] < 0.5, masks[0], masks[1]) if masks[1:] else masks[0]
    return x * (1 - mask) + partners * mask, mask.reshape(len(x), -1).mean(1)


def sample_symmetric_beta(seeds: Array, alpha: float) -> Array:
    """Sample Beta(alpha, alpha) for each seed.

    This maps a polar-method sample of Student's t (Devroye, 1996). `jax.random.beta` needs a rejection loop, for
    whose condition a GPU would wait on the host.
    """
    radius = jnp.sqrt(jnp.expm1(-jnp.log1p(-prng.uniform(seeds, 0)) / alpha))
    return (1 + jnp.sin(jnp.arctan(radius * jnp.cos(2 * jnp.pi * prng.uniform(seeds, 1))))) / 2


def sample_box_masks(seeds: Array, side_fractions: Array | float, height: int, width: int) -> Array:
    """Return boolean (N, H, W, 1) masks of boxes with uniformly sampled centers. The image's edges clip a box."""
    centers = [(jnp.arange(size) + 0.5) / size for size in (height, width)]
    half_sides = jnp.reshape(side_fractions / 2, (-1, 1))
    within_y, within_x = (abs(centers[axis] - prng.uniform(seeds, axis)[:, None]) < half_sides for axis in (0, 1))
    return within_y[:, :, None, None] & within_x[:, None, :, None]
