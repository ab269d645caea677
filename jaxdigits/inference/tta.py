"""Test-time augmentation (TTA)."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
from jax import Array

from jaxdigits import prng
from jaxdigits.augmentation.config import Augment
from jaxdigits.core.data_spec import Examples
from jaxdigits.data import hash_examples
from jaxdigits.data.chunking import convert_array
from jaxdigits.errors import UserError
from jaxdigits.recipes.config import Recipe


def generate_tta_examples(examples: Examples, recipe: Recipe, copy_count: int | None = None) -> Iterator[Examples]:
    """Yield `examples`, then copies under the recipe's geometric augmentation, or else shifted by up to a pixel."""
    x = examples.x
    if copy_count is None:
        copy_count = recipe.tta if x.ndim == 4 else 0
    if copy_count < 0:
        raise UserError(f"tta is the number of augmented copies, so it must be 0 or more, got {copy_count}.")
    if copy_count and x.ndim != 4:
        raise UserError("Test-time augmentation needs images, but this model takes a table. Remove tta (--tta).")
    yield examples
    # The other augmentations destroy information, which helps training but not prediction.
    for copy_index in range(copy_count):
        warp = partial(_augment_chunk, recipe.augment.geometric or Augment(shift=1 / max(x.shape[1:3])), copy_index)
        yield examples._replace(x=convert_array(x, x.dtype, warp))


def _augment_chunk(augment: Augment, copy_index: int, images: np.ndarray) -> np.ndarray:
    """An image's hash seeds its warp, so that its prediction does not depend on its index or on the other images."""
    warped = np.array(_apply_augment(augment, images, hash_examples(images).astype(np.uint32), copy_index))
    return warped.round() if images.dtype == np.uint8 else warped  # the model is compiled for the original dtype


@partial(jax.jit, static_argnums=0)
def _apply_augment(augment: Augment, images: Array, seeds: Array, copy_index: int) -> Array:
    return augment(images, prng.fold_in(seeds, copy_index))
