"""Networks written once, as functions of a framework's `ops` and a batch. Each returns features for a linear head."""

from collections.abc import Callable
from typing import NamedTuple

BATCH_SIZE, CLASS_COUNT = 64, 10


class Architecture(NamedTuple):
    compute_features: Callable
    input_shape: tuple[int, int, int]


def apply_gelu_resnet(ops, x):
    def apply_block(x, width):
        return ops.gelu(ops.batch_norm(ops.conv(x, width, 3)))

    x = apply_block(x, 32)
    for width in (64, 128):
        x = ops.max_pool(apply_block(x, width), 2, 2)
        x = x + apply_block(apply_block(x, width), width)
    return ops.average_pixels(x)


def apply_silu_resnet(ops, x):
    """ResNet-14 for CIFAR-10, at 1.5 times the width."""
    x = ops.silu(ops.batch_norm(ops.conv(x, 24, 3)))
    for width, stride in (24, 1), (24, 1), (48, 2), (48, 1), (96, 2), (96, 1):
        y = ops.silu(ops.batch_norm(ops.conv(x, width, 3, stride)))
        shortcut = x if stride == 1 else ops.batch_norm(ops.conv(x, width, 1, stride))
        x = ops.silu(ops.batch_norm(ops.conv(y, width, 3)) + shortcut)
    return ops.average_pixels(x)


def apply_preactivation_resnet(ops, x):
    for width, size in (32, 5), (64, 3), (128, 3):
        x = ops.average_pool(ops.conv(x, width, size), 2)
        y = ops.conv(ops.gelu(ops.batch_norm(x)), width, size)
        x = x + ops.conv(ops.gelu(ops.batch_norm(y)), width, 3)
    return ops.average_pixels(ops.gelu(ops.batch_norm(x)))


def apply_photo_resnet(ops, x):
    """ResNet-10 at half the width, with the ImageNet stem."""
    x = ops.max_pool(ops.silu(ops.batch_norm(ops.conv(x, 32, 7, 2))), 3, 2)
    for width, stride in (32, 1), (64, 2), (128, 2), (256, 2):
        y = ops.silu(ops.batch_norm(ops.conv(x, width, 3, stride)))
        shortcut = x if stride == 1 else ops.batch_norm(ops.conv(x, width, 1, stride))
        x = ops.silu(ops.batch_norm(ops.conv(y, width, 3)) + shortcut)
    return ops.average_pixels(x)


def apply_mobilenet(ops, x):
    """Inverted residual blocks, with depthwise convolutions."""
    x, input_width = ops.silu(ops.batch_norm(ops.conv(x, 16, 3))), 16
    for width, stride in (24, 2), (24, 1), (48, 2), (48, 1):
        y = ops.silu(ops.batch_norm(ops.conv(x, 4 * input_width, 1)))
        y = ops.silu(ops.batch_norm(ops.conv(y, 4 * input_width, 3, stride, groups=4 * input_width)))
        y = ops.batch_norm(ops.conv(y, width, 1))
        x, input_width = x + y if stride == 1 else y, width
    return ops.average_pixels(x)


def apply_vit(ops, x):
    x = ops.add_positions(ops.embed_patches(x, 96, 4))
    for _ in range(4):
        x = x + ops.attend(ops.layer_norm(x), 4)
        x = x + ops.dense(ops.gelu(ops.dense(ops.layer_norm(x), 192)), 96)
    return ops.layer_norm(x).mean(1)


def apply_mixer(ops, x):
    x = ops.embed_patches(x, 96, 4)
    for _ in range(4):
        x = x + ops.dense(ops.gelu(ops.dense(ops.layer_norm(x).swapaxes(1, 2), 64)), 64).swapaxes(1, 2)
        x = x + ops.dense(ops.gelu(ops.dense(ops.layer_norm(x), 192)), 96)
    return ops.layer_norm(x).mean(1)


ARCHITECTURES = {
    "gelu-resnet": Architecture(apply_gelu_resnet, (32, 32, 3)),
    "silu-resnet": Architecture(apply_silu_resnet, (32, 32, 3)),
    "preactivation-resnet": Architecture(apply_preactivation_resnet, (28, 28, 1)),
    "photo-resnet": Architecture(apply_photo_resnet, (96, 96, 3)),
    "mobilenet": Architecture(apply_mobilenet, (32, 32, 3)),
    "vit": Architecture(apply_vit, (32, 32, 3)),
    "mixer": Architecture(apply_mixer, (32, 32, 3)),
}
