"""The affine part of a normalization, with a backward pass of two reductions and no intermediate array."""

import jax
from jax import Array


@jax.custom_vjp
def center_and_scale(rows: Array, mean: Array, scale: Array) -> Array:
    """Compute `(rows - mean) * scale`, where `mean` and `scale` have one row."""
    return (rows - mean) * scale


def _backward(residuals: tuple[Array, Array, Array], gradient: Array) -> tuple[Array, Array, Array]:
    rows, mean, scale = residuals
    total = gradient.sum(0, keepdims=True)  # XLA shares it with the gradient of a bias that is added next
    return gradient * scale, -total * scale, (gradient * rows).sum(0, keepdims=True) - mean * total


center_and_scale.defvjp(lambda *operands: (center_and_scale(*operands), operands), _backward)
