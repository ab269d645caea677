"""The built-in layers, in plain JAX. Batches are NHWC images or NC vectors, and a `Shape` excludes the batch axis."""

from jaxdigits.layers.base import Context, Initializer, Layer, Params, Shape
from jaxdigits.layers.conv import Conv
from jaxdigits.layers.dropout import Dropout
from jaxdigits.layers.linear import Dense, Flatten
from jaxdigits.layers.normalization import BatchNorm, LayerNorm
from jaxdigits.layers.pooling import AvgPool, GlobalPool, Pool
from jaxdigits.layers.residual import Residual
