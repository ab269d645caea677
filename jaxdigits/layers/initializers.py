"""Parameter initialization with the distributions of Keras and PyTorch."""

import math

import jax.numpy as jnp
from jax import Array

from jaxdigits import prng
from jaxdigits.layers.base import Initializer, Params, Shape


def init_kernel_and_bias(seed: Array, shape: Shape, initializer: Initializer) -> Params:
    """Sample a kernel of `shape` (..., inputs, outputs) and its bias. Leading axes are spatial, and count in both fans.

    "keras" gives a Glorot-uniform kernel and a zero bias. "pytorch" samples both within 1 / sqrt(fan_in).
    """

    def sample(stream: int, shape: Shape, bound: float) -> Array:
        return prng.sample_symmetric(prng.fold_in(seed, stream), shape) * bound

    fan_in, fan_out = math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
    if initializer == "keras":
        return {"kernel": sample(0, shape, math.sqrt(6 / (fan_in + fan_out))), "bias": jnp.zeros(shape[-1], "float32")}
    return {"kernel": sample(0, shape, fan_in**-0.5), "bias": sample(1, shape[-1:], fan_in**-0.5)}
