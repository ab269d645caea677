import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxdigits as jd


def count_conv(size, channels, filters):
    return (size * size * channels + 1) * filters


def count_dense(inputs, units):
    return (inputs + 1) * units


MNIST_CNN = (
    count_conv(3, 1, 32)
    + count_conv(3, 32, 32)
    + count_conv(3, 32, 64)
    + count_conv(3, 64, 64)
    + count_dense(1024, 512)
    + count_dense(512, 10)
)
PARAMETER_COUNTS = {
    "mnist-linear": count_dense(784, 10),
    "mnist-mlp": count_dense(784, 512) + count_dense(512, 10),
    "mnist-cnn": MNIST_CNN,
    "mnist-cnn-aug": MNIST_CNN,
    "mnist-cnn-bn": MNIST_CNN + 2 * (32 + 32 + 64 + 1024 + 512),
    "mnist-wide-cnn": count_conv(5, 1, 64)
    + count_conv(5, 64, 128)
    + count_dense(10 * 10 * 128, 128)
    + count_dense(128, 10),
    "kannada-cnn": count_conv(3, 1, 32)
    + count_conv(3, 32, 64)
    + count_dense(7 * 7 * 64, 64)
    + count_dense(64, 10)
    + 2 * (32 + 64 + 64),
    "cats-dogs": 3_453_121,  # as Keras prints it
    "points-mlp": count_dense(2, 50) + count_dense(50, 3),
    "tiny-cnn": count_conv(3, 1, 1) + count_dense(4, 1),
    "sine-mlp": count_dense(1, 40) + count_dense(40, 1),
}


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_summary_counts_parameters_of_presets(name):
    assert jd.summary(name).parameters == PARAMETER_COUNTS[name]


class FlaxConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(4, (3, 3), strides=2)(x)
        return nn.Dense(3)(x.reshape(len(x), -1))


@pytest.mark.parametrize("model", [[jd.Conv(4, stride=2, padding="same")], FlaxConvNet()], ids=["layers", "module"])
def test_summary_infers_shapes_and_flops_from_data(model):
    summary = jd.summary(jd.Recipe(model=model), jd.Dataset(np.zeros((6, 9, 6, 2)), [0, 1, 2] * 2))
    assert [(row.shape, row.parameters, row.flops) for row in summary.rows] == [
        ((9, 6, 2), 0, 0),
        ((5, 3, 4), count_conv(3, 2, 4), 2 * 18 * 60),
        ((3,), count_dense(60, 3), 2 * 60 * 3),
    ]


class Attention(nn.Module):
    head_count: int

    @nn.compact
    def __call__(self, x):
        tokens = nn.MultiHeadDotProductAttention(self.head_count)(x.reshape(len(x), 6, 8))
        return nn.Dense(3)(tokens.mean(1))


@pytest.mark.parametrize("head_count", [1, 4])
def test_summary_counts_attention_flops(head_count):
    summary = jd.summary(jd.Recipe(model=Attention(head_count), usual_shape=(48,), usual_classes=3))
    projection, token_matmul = 2 * 6 * 8 * 8, 2 * 6 * 6 * 8
    flops = {row.name: row.flops for row in summary.rows}
    assert flops["MultiHeadDotProductAttention_0/query"] == projection
    assert summary.flops == 4 * projection + 2 * token_matmul + 2 * 8 * 3


class WeightSharing(nn.Module):
    @nn.compact
    def __call__(self, x):
        layer, matrix = nn.Dense(4), self.param("matrix", nn.initializers.ones, (4, 4))
        x, _ = jax.lax.scan(lambda carry, _: (carry @ matrix, None), layer(layer(x)), length=5)
        return nn.Dense(3)(x)


def test_summary_counts_repeated_calls_and_scans():
    summary = jd.summary(jd.Recipe(model=WeightSharing(), usual_shape=(4,), usual_classes=3))
    assert [row.flops for row in summary.rows] == [0, 2 * 32, 24, 5 * 32]
