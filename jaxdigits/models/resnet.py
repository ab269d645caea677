"""ResNet-18 and ResNet-50 as built-in layers, and the `Backbone` setting that selects one."""

import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self, get_args

from jaxdigits.layers import BatchNorm, Conv, GlobalPool, Layer, Pool, Residual
from jaxdigits.layers.activations import Activation
from jaxdigits.utils.config_types import Config, NonNegativeFloat
from jaxdigits.utils.filesystem import PathLike

Architecture = Literal["resnet18", "resnet50"]

_BLOCKS_PER_STAGE = {"resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


@dataclass(frozen=True)
class Backbone(Config):
    """A pretrained feature extractor, which precedes the recipe's layers. Its BatchNorm statistics are frozen.

    Attributes:
        weights: A directory that contains timm's `model.safetensors`, or a model name on the Hugging Face hub.
        architecture: "resnet18" or "resnet50". Defaults to the one that `weights` mentions, else "resnet18".
        rate: The multiplier of the recipe's learning rate for the backbone's parameters. 0 freezes them.
    """

    weights: str = "timm/resnet18.a1_in1k"
    architecture: Architecture | None = None
    rate: NonNegativeFloat = 0.0

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers from (N, H, W, C) images to (N, F) pooled features."""
        return build_resnet(self.architecture or max(get_args(Architecture), key=self.weights.lower().rfind))

    def with_weights(self, source: PathLike) -> Self:
        """Return a copy that uses the weights `source`. An architecture's name selects its default weights."""
        name = os.fspath(source)
        return replace(self, weights=f"timm/{name}.a1_in1k" if name in _BLOCKS_PER_STAGE else name, architecture=None)


@cache
def build_resnet(architecture: Architecture) -> tuple[Layer, ...]:
    """Build the network of He et al. (2015) without its classifier, with a bottleneck's stride on its 3x3 kernel."""
    layers: list[Layer] = [*_build_conv_bn(64, 7, 2), Pool(3, stride=2, padding=1)]
    channels = 64
    for stage, block_count in enumerate(_BLOCKS_PER_STAGE[architecture]):
        for block in range(block_count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            filters = width if architecture == "resnet18" else 4 * width
            if architecture == "resnet18":
                body = _build_conv_bn(width, 3, stride) + _build_conv_bn(filters, 3, 1, "none")
            else:
                bottleneck = _build_conv_bn(width, 1) + _build_conv_bn(width, 3, stride)
                body = bottleneck + _build_conv_bn(filters, 1, 1, "none")
            layers.append(Residual(body, () if filters == channels else _build_conv_bn(filters, 1, stride, "none")))
            channels = filters
    return *layers, GlobalPool()


def _build_conv_bn(filters: int, size: int, stride: int = 1, activation: Activation = "relu") -> tuple[Layer, ...]:
    return Conv(filters, size, stride, size // 2, "none", bias=False), BatchNorm(0.9, 1e-5, activation)
