"""Two-dimensional convolution."""

from dataclasses import dataclass, field
from typing import Literal

from jax import Array, lax

from jaxdigits.errors import UserError
from jaxdigits.layers.activations import Activation, apply_bias_activation
from jaxdigits.layers.base import Context, Initializer, Layer, Params, Shape
from jaxdigits.layers.initializers import init_kernel_and_bias
from jaxdigits.utils.config_types import NonNegativeInt, PositiveInt

Padding = tuple[tuple[int, int], ...]  # (before, after) for the height and the width


@dataclass(frozen=True)
class Conv(Layer):
    """A square convolution, a bias and an activation, from (N, H, W, C) to (N, H', W', filters).

    Attributes:
        filters: The number of output channels.
        size: The kernel's height and width.
        stride: The step between windows, along both axes.
        padding: "valid", "same", or the number of zeros on each side. With a stride, "same" may pad the end more.
        activation: "relu", "tanh", "sigmoid", "gelu", "silu" or "none".
        bias: Whether to add a bias.
        groups: The number of groups of input channels, each of which has `filters / groups` filters of its own.
            With one group for each input channel, the convolution is depthwise.
    """

    kind = "conv"
    optional_fields = ("groups",)

    filters: PositiveInt
    size: PositiveInt = 3
    stride: PositiveInt = 1
    padding: Literal["valid", "same"] | NonNegativeInt = "valid"
    activation: Activation = "relu"
    bias: bool = True
    groups: PositiveInt = field(default=1, kw_only=True)

    @property
    def label(self) -> str:
        return f"Conv {self.filters} {self.size}x{self.size}" + (f" in {self.groups} groups" if self.groups > 1 else "")

    def compute_padding(self, spatial_shape: Shape) -> Padding:
        if isinstance(self.padding, int):
            return ((self.padding, self.padding),) * 2
        return tuple(lax.padtype_to_pads(spatial_shape, (self.size,) * 2, (self.stride,) * 2, self.padding.upper()))

    def compute_output_shape(self, shape: Shape) -> Shape:
        padding = self.padding if isinstance(self.padding, int) else 0
        extent = 1 if self.padding == "same" else self.size - 2 * padding
        spatial_shape = count_windows(self, shape, extent, self.stride)
        if shape[-1] % self.groups or self.filters % self.groups:
            raise UserError(
                f"Conv's groups must divide its filters and its input channels, got groups={self.groups}, "
                f"filters={self.filters} and {shape[-1]} input channels."
            )
        return *spatial_shape, self.filters

    def init_params(self, seed: Array, shape: Shape, initializer: Initializer) -> Params:
        params = init_kernel_and_bias(seed, (self.size, self.size, shape[-1] // self.groups, self.filters), initializer)
        return params if self.bias else {"kernel": params["kernel"]}

    def __call__(self, x: Array, params: Params, context: Context) -> Array:
        x = convolve(x, params["kernel"].astype(x.dtype), self.stride, self.compute_padding(x.shape[1:3]))
        return apply_bias_activation(x, params.get("bias"), self.activation)


def convolve(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    """Cross-correlate NHWC `x` with an HWIO `kernel`, whose axis I has the size of one group of channels."""
    layouts, group_count = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // kernel.shape[2]
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layouts, feature_group_count=group_count
    )


def count_windows(layer: Layer, shape: Shape, extent: int = 1, stride: int = 1) -> Shape:
    """Return the output height and width of a sliding window whose first position needs `extent` input pixels."""
    if len(shape) != 3:
        raise UserError(f"{layer.label} needs images, got inputs of shape {shape}. Use Dense layers.")
    if min(shape[:2]) < extent:
        reason = f"{layer.label} gets {shape[0]}x{shape[1]} pixels"
        raise UserError(f"The images are too small for this model: {reason}. Use larger images or fewer layers.")
    return tuple((size - extent) // stride + 1 for size in shape[:2])
