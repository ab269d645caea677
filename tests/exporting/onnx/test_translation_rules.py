"""Comparisons of ONNX Runtime with JAX, on models with random weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

pytest.importorskip("onnxruntime")

import onnxruntime

from jaxdigits import AvgPool, BatchNorm, Conv, Dense, Dropout, Flatten, GlobalPool, LayerNorm, Network, Pool, Residual
from jaxdigits.exporting.onnx.model import serialize_onnx
from jaxdigits.exporting.onnx.translation_rules import UnsupportedOperationError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 13, 11, 3)).astype("f4")


class FlaxModule(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = jax.checkpoint(nn.gelu)(nn.Conv(6, (3, 2), (1, 2), kernel_dilation=(2, 1), feature_group_count=3)(x))
        x = nn.BatchNorm(use_running_average=True)(nn.avg_pool(x, (3, 2), (2, 1), "SAME"))
        x = x * nn.sigmoid(nn.Dense(6)(x.mean((1, 2), keepdims=True)))
        x = jnp.concatenate([nn.leaky_relu(nn.Dense(2)(x)), nn.LayerNorm()(x)], -1)
        return nn.Dense(4)(nn.max_pool(jax.lax.slice_in_dim(x, 1, None, 2, axis=2), (2, 2)).reshape(len(x), -1))


class WeightsFirst(nn.Module):
    @nn.compact
    def __call__(self, x):
        mixed = jnp.tensordot(self.param("kernel", nn.initializers.ones, (2, 5, 3)), x, (2, 3))  # (2, 5, N, H, W)
        return nn.Dense(4)(nn.gelu(jnp.moveaxis(mixed, 2, 0), approximate=False).reshape(len(x), -1))


MODULES = {
    "classic": Network((Conv(4), BatchNorm(), Conv(5, 2, activation="tanh"), Pool(), Dropout(0.5), Dense(4))),
    "uneven": Network((Conv(1, 4, 2, "same", "sigmoid"), Pool(1), Pool(3), Flatten(), BatchNorm(), Dense(4, "none"))),
    "residual": Network(
        (
            Conv(4, 7, 2, 3, "none", bias=False),
            BatchNorm(activation="relu"),
            Pool(3, 2, 1),
            Residual((Conv(4, padding=1), BatchNorm())),
            Residual((Conv(6, 3, 2, 1), BatchNorm()), (Conv(6, 1, 2, activation="none"),)),
            GlobalPool(),
            Dense(4, "none"),
        )
    ),
    "separable": Network(
        (
            Conv(6, 3, padding="same", activation="gelu", groups=3),
            LayerNorm(),
            Conv(4, 1, activation="silu", groups=2),
            AvgPool(3, 2, 1),
            Dense(4, "none"),
        )
    ),
    "weights_first": WeightsFirst(),
    "flax": FlaxModule(),
}


def convert_to_onnx(predict):
    specs = {"input": ("x", X.shape[1:]), "output": ("y", (4,))}
    metadata = {key: {"name": name, "dtype": "float32", "shape": shape} for key, (name, shape) in specs.items()}
    return serialize_onnx(lambda x: predict(x[None])[0], metadata | {"classes": None})


def bind_random_weights(module):
    def sample_leaf(path, leaf):
        return RNG.uniform(0.5 if path[-1].key == "var" else -0.6, 0.7, leaf.shape).astype("f4")

    variables = jax.tree.map_with_path(sample_leaf, jax.eval_shape(module.init, jax.random.key(0), X))
    return lambda x: module.apply(variables, x)


@pytest.mark.parametrize("name", MODULES)
def test_onnx_runtime_matches_jax(name):
    predict = bind_random_weights(MODULES[name])
    model, expected = convert_to_onnx(predict), jax.jit(predict)(X)
    onnx.checker.check_model(model, full_check=True)
    assert np.ptp(expected, axis=0).max() > 0.01
    np.testing.assert_allclose(onnxruntime.InferenceSession(model).run(None, {"x": X})[0], expected, 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["classic", "residual"])
def test_onnx_graph_transposes_images_once(name):
    model = onnx.load_from_string(convert_to_onnx(bind_random_weights(MODULES[name])))
    layout_operators = [node.op_type for node in model.graph.node if node.op_type in ("Transpose", "Reshape", "Gather")]
    assert layout_operators == ["Transpose", "Reshape"]


@pytest.mark.parametrize(
    ("predict", "cause"),
    [(jnp.cumsum, "cumsum"), (lambda x: x.astype("bfloat16"), "bfloat16"), (lambda x: x[0, 0] @ x[0, 0].T, "matmul")],
)
def test_serialize_onnx_names_unsupported_operation(predict, cause):
    with pytest.raises(UnsupportedOperationError, match=cause):
        convert_to_onnx(predict)
