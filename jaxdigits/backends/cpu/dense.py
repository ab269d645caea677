"""The matmul of a dense layer, with cheaper ways to compute its kernel's gradient."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdigits.distributed.sharding import BatchSharding

_VECTOR_LANES = 16
_MIN_KERNEL_SIZE = 2**18
_MAX_REMOTE_EXAMPLES = 96  # with more, the larger matmul costs what the smaller collective saves


def uses_all_gather(kernel_size: int, sharding: BatchSharding) -> bool:
    """Return whether to all-gather a layer's inputs and output gradients instead of all-reducing its gradient."""
    return kernel_size >= _MIN_KERNEL_SIZE and 0 < sharding.remote_example_count <= _MAX_REMOTE_EXAMPLES


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Array, kernel: Array, axis_name: str | None) -> Array:
    """Compute `x @ kernel`. With an `axis_name`, the kernel's gradient is already the mean over that axis."""
    return x @ kernel


def _backward(axis_name: str | None, residuals: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    input_dim, output_dim = kernel.shape
    grad_x = gradient @ kernel.T
    if axis_name:
        local = jnp.concatenate([x, gradient / lax.axis_size(axis_name)], axis=1)
        x, gradient = jnp.split(lax.all_gather(local, axis_name, tiled=True), [input_dim], axis=1)
    if output_dim < _VECTOR_LANES < input_dim:  # XLA vectorizes along a matmul's last axis, so make it the long one
        return grad_x, lax.optimization_barrier(gradient.T @ x).T
    return grad_x, x.T @ gradient


matmul.defvjp(lambda x, kernel, _: (x @ kernel, (x, kernel)), _backward)
