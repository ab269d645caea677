"""Random ResNet weights with timm's names and layout, and a NumPy reference implementation of the forward pass."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def make_resnet_tensors(block_counts=(2, 2, 2, 2), *, bottleneck=False, class_count=5, seed=0):
    rng, tensors = np.random.default_rng(seed), {}

    def sample_uniform(low, high, *shape):
        return rng.random(shape, np.float32) * np.float32(high - low) + np.float32(low)

    def add_conv_bn(conv, norm, channels, filters, size):
        bound = 2 / (channels * size * size) ** 0.5
        tensors[f"{conv}.weight"] = sample_uniform(-bound, bound, filters, channels, size, size)
        tensors.update({f"{norm}.{name}": sample_uniform(0.6, 1.2, filters) for name in ("weight", "running_var")})
        tensors.update({f"{norm}.{name}": sample_uniform(-0.2, 0.2, filters) for name in ("bias", "running_mean")})
        tensors[f"{norm}.num_batches_tracked"] = np.array(7)
        return filters

    channels = add_conv_bn("conv1", "bn1", 3, 64, 7)
    for stage, block_count in enumerate(block_counts):
        width = 64 * 2**stage
        body = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3)] * 2
        for block in (f"layer{stage + 1}.{index}" for index in range(block_count)):
            input_channels = channels
            for index, (filters, size) in enumerate(body, 1):
                channels = add_conv_bn(f"{block}.conv{index}", f"{block}.bn{index}", channels, filters, size)
            if input_channels != channels:
                add_conv_bn(f"{block}.downsample.0", f"{block}.downsample.1", input_channels, channels, 1)
    tensors["fc.weight"] = sample_uniform(-0.05, 0.05, class_count, channels)
    tensors["fc.bias"] = sample_uniform(-1, 1, class_count)
    return tensors


def compute_reference_features(tensors, images):
    """Return the (N, F) pooled features of normalized NHWC `images`."""

    def extract_windows(x, size, stride):
        padded = np.pad(x, [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2])
        return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]

    def apply_conv_bn(conv, norm, x, stride):
        kernel = tensors[f"{conv}.weight"]
        y = np.tensordot(extract_windows(x, kernel.shape[-1], stride), kernel, [(1, 4, 5), (1, 2, 3)])
        y = (y - tensors[f"{norm}.running_mean"]) / np.sqrt(tensors[f"{norm}.running_var"] + 1e-5)
        return (y * tensors[f"{norm}.weight"] + tensors[f"{norm}.bias"]).transpose(0, 3, 1, 2)

    x = extract_windows(apply_conv_bn("conv1", "bn1", images.transpose(0, 3, 1, 2), 2).clip(0), 3, 2).max((4, 5))
    for stage, block_index in itertools.product(range(1, 5), range(6)):
        block, stride = f"layer{stage}.{block_index}", 2 if stage > 1 and block_index == 0 else 1
        if f"{block}.conv1.weight" not in tensors:
            continue
        y = x
        for index, conv_stride in enumerate([1, stride, 1] if f"{block}.conv3.weight" in tensors else [stride, 1], 1):
            y = apply_conv_bn(f"{block}.conv{index}", f"{block}.bn{index}", y.clip(0), conv_stride)
        if f"{block}.downsample.0.weight" in tensors:
            x = apply_conv_bn(f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = (x + y).clip(0)
    return x.mean((2, 3))
