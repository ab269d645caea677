"""The `architectures` in eager PyTorch: channels-last, with fused Adam."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional

from frameworks.architectures import ARCHITECTURES, BATCH_SIZE, CLASS_COUNT
from frameworks.timing import make_step_benchmark, time_call
from frameworks.torch_mnist_reference import enable_optimizations


class Classifier(nn.Module):
    """The module is its own `ops`. Its first call creates the layers, and later calls use them in the same order."""

    gelu, silu = staticmethod(functional.gelu), staticmethod(functional.silu)

    def __init__(self, architecture):
        super().__init__()
        self._architecture, self.layers, self._layer_index = architecture, nn.ModuleList(), 0

    def forward(self, x):
        self._layer_index = 0
        return self.dense(ARCHITECTURES[self._architecture].compute_features(self, x), CLASS_COUNT)

    def conv(self, x, width, size, stride=1, groups=1):
        return self._get_layer(nn.Conv2d, x.shape[1], width, size, stride, size // 2, groups=groups, bias=False)(x)

    def batch_norm(self, x):
        return self._get_layer(nn.BatchNorm2d, x.shape[1])(x)

    def max_pool(self, x, size, stride):
        return functional.max_pool2d(x, size, stride, (size - 1) // 2)

    def average_pool(self, x, size):
        return functional.avg_pool2d(x, size)

    def average_pixels(self, x):
        return functional.adaptive_avg_pool2d(x, 1).flatten(1)

    def embed_patches(self, x, width, size):
        return self._get_layer(nn.Conv2d, x.shape[1], width, size, size)(x).flatten(2).swapaxes(1, 2)

    def add_positions(self, x):
        return x + self._get_layer(nn.Embedding, *x.shape[1:]).weight

    def attend(self, x, head_count):
        layer = self._get_layer(nn.MultiheadAttention, x.shape[-1], head_count, batch_first=True)
        return layer(x, x, x, need_weights=False)[0]

    def layer_norm(self, x):
        return self._get_layer(nn.LayerNorm, x.shape[-1])(x)

    def dense(self, x, width):
        return self._get_layer(nn.Linear, x.shape[-1], width)(x)

    def _get_layer(self, layer_class, *args, **kwargs):
        if self._layer_index == len(self.layers):
            self.layers.append(layer_class(*args, **kwargs))
        self._layer_index += 1
        return self.layers[self._layer_index - 1]


def time_eager_loop(architecture):
    enable_optimizations()
    x = torch.rand(BATCH_SIZE, *ARCHITECTURES[architecture].input_shape).permute(0, 3, 1, 2)
    y, network = torch.randint(CLASS_COUNT, (BATCH_SIZE,)), Classifier(architecture)
    network(x)
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def run_steps(step_count):
        for _ in range(step_count):
            optimizer.zero_grad()
            functional.cross_entropy(network(x), y).backward()
            optimizer.step()

    return make_step_benchmark(
        partial(time_call, run_steps), parameters=sum(each.numel() for each in network.parameters())
    )
