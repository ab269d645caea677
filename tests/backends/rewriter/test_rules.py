"""Each rule of the rewriter, and the equations that must run as written."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding

from jaxdigits.backends.rewriter import analyze_function, rewrite_function
from jaxdigits.distributed.sharding import BATCH_SHARDED, make_mesh
from tests.support.numerics import assert_trees_close, compute_value_and_vjp

# Equal dimensions let a confusion of axes pass every shape check, so that only the values reveal it.
X = np.random.default_rng(0).normal(size=(4, 4, 4, 4)).astype("f4")
KERNEL = np.random.default_rng(1).normal(size=(3, 3, 4, 4)).astype("f4") / 6
NHWC = "NHWC", "HWIO", "NHWC"


def convolve(x, kernel, window_strides=(1, 1), padding="SAME", dimension_numbers=NHWC, **options):
    return lax.conv_general_dilated(x, kernel, window_strides, padding, dimension_numbers=dimension_numbers, **options)


def pool_maximum(x, window=(1, 2, 2, 1), strides=(1, 2, 2, 1), padding="VALID", **options):
    return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding, **options)


def assert_rewrite_is_equal(function, backend="tuned", x=X):
    actual, expected = (
        compute_value_and_vjp(each, KERNEL, x) for each in (rewrite_function(function, backend), function)
    )
    assert_trees_close(actual, expected, atol=1e-6, scaled_atol=3e-5)


def format_jaxpr(function, x=X):
    return str(jax.make_jaxpr(function)(KERNEL, x))


def make_identity(transform_gradient):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, gradient: (transform_gradient(gradient),))
    return identity


@jax.custom_jvp
def round_straight_through(x):
    return jnp.round(x)


@jax.custom_jvp
def flip_tangent(x):
    return 2 * x


round_straight_through.defjvps(lambda tangent, *_: tangent)
flip_tangent.defjvps(lambda tangent, *_: tangent[:, ::-1])

REPLACED = {
    "nchw": lambda k, x: convolve(x, k.transpose(3, 2, 0, 1), dimension_numbers=("NCHW", "OIHW", "NCHW")),
    "mixed_layouts": lambda k, x: convolve(x, k, (2, 2), ((2, 0), (1, 2)), ("CWNH", "WHOI", "HNCW")),
    "depthwise": lambda k, x: convolve(x, k[:, :, :1], (2, 2), feature_group_count=4),
    "feature_groups": lambda k, x: convolve(x, k[:, :, :2], feature_group_count=2),
    "channel_multiplier": lambda k, x: convolve(x[..., :2], k[:, :, :1], feature_group_count=2),
    "nested_jit": jax.jit(lambda k, x: jax.jit(convolve)(x, k)),
    "vmap": lambda k, x: jax.vmap(lambda image: convolve(image[None], k)[0])(x),
    "sum_pool": lambda k, x: lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
}
AS_WRITTEN = {
    "kernel_dilation": lambda k, x: convolve(x, k, rhs_dilation=(2, 2)),
    "input_dilation": lambda k, x: convolve(x, k, padding=((1, 1), (1, 1)), lhs_dilation=(2, 2)),
    "batch_groups": lambda k, x: convolve(x, k, batch_group_count=2),
    "unequal_strides": lambda k, x: convolve(x, k, (1, 2)),
    "rectangular_kernel": lambda k, x: convolve(x, k[:1]),
    "large_kernel": lambda k, x: convolve(x, jnp.tile(k, (3, 3, 1, 1))),
    "negative_padding": lambda k, x: convolve(x, k, padding=((-1, 1), (0, 0))),
    "wide_padding": lambda k, x: convolve(x, k, padding=((3, 3), (3, 3))),
    "empty_batch": lambda k, x: convolve(x[:0], k),
    "precision": lambda k, x: convolve(x, k, precision="highest"),
    "bfloat16": lambda k, x: convolve(x.astype("bfloat16"), k.astype("bfloat16"), preferred_element_type="float32"),
    "one_dimension": lambda k, x: convolve(x[0], k[0], (1,), dimension_numbers=("NWC", "WIO", "NWC")),
    "checkpoint": jax.checkpoint(lambda k, x: convolve(x, k)),
    "scan": lambda k, x: lax.scan(lambda x, _: (convolve(x, k), None), x, length=2)[0],
    "cond": lambda k, x: lax.cond(x.sum() > 0, convolve, lambda x, k: x, x, k),
}
AFTER_CONVOLUTION = {
    "broadcasts": lambda x: x * X[0, 0, 0] + X[:, :1, :1, :1] - X[:1, :, :1] * x + X[:1, :, :, :1] / (2 + x**2) + X,
    "centering": lambda x: (
        (x - X[:, :1, :1]) * x.mean((0, 1, 2)) + (x.max(3, keepdims=True) - 1 - X[:, :1, :1, :1]) * X[0, 0, 0]
    ),
    "sums": lambda x: (
        jnp.stack([x.sum(axes) for axes in [(0, 1), (1, 2), (0, 3), (2, 3)]]) + x.sum((0, 1, 2)) + x.sum()
    ),
    "channel_reductions": lambda x: x * x.sum(3)[..., None] + x.max(3)[:, None] + x.min(1, keepdims=True),
    "tied_maximum": lambda x: round_straight_through(x).max((0, 1, 2)),
    "reshapes": lambda x: (
        x.reshape(4, 4, 4, 2, 2).sum(3).reshape(4, 8, 4) + lax.reshape(x, X.shape, (1, 0, 2, 3)).sum()
    ),
    "unit_axes": lambda x: (jnp.expand_dims(x, (1, 3)) * X[0, 0, 0]).squeeze(1).reshape(1, 4, 4, 4, 2, 2).sum(4),
    "transposing_broadcast": lambda x: x * lax.broadcast_in_dim(x.sum(3), X.shape, (0, 2, 3)),
    "transposing_reshape": lambda x: lax.reshape(x, X.shape, (1, 0, 2, 3)),
    "concatenations": lambda x: jnp.stack([jnp.concatenate([x, X], axis).ravel() for axis in range(4)]),
    "dense": lambda x: x @ X[0, 0] + jnp.einsum("nhwc,dc->nhwd", x, X[0, 1]) + jnp.einsum("nhwc,hd->nwcd", x, X[1, 1]),
    "other_layout": lambda x: x + convolve(x, KERNEL, dimension_numbers=("NCHW", "HWIO", "NCHW")),
    "dtypes": lambda x: jnp.where(x > 0, x.astype(int), x * (x < -1)),
    "stop_gradient": lambda x: x * lax.stop_gradient(x),
    "relu_at_zero": lambda x: jax.nn.relu(round_straight_through(x)) + jnp.maximum(round_straight_through(x), 0),
    "elementwise_vjp": make_identity(lambda gradient: jnp.clip(-gradient, -0.5, 0.5)),
    "per_example_vjp": make_identity(lambda gradient: gradient - gradient.mean((1, 2, 3), keepdims=True)),
    "constant_vjp": make_identity(lambda gradient: gradient * X),
    "iota_vjp": make_identity(lambda gradient: gradient * lax.broadcasted_iota("float32", X.shape, 1)),
    "flipping_jvp": flip_tangent,
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(x) * x[:, :1]),
    "scan": lambda x: lax.scan(lambda total, image: (total + image, total), x[0], x)[1],
}
POOLS = {
    "overlapping": partial(pool_maximum, window=(1, 3, 3, 1), padding="SAME"),
    "gaps": partial(pool_maximum, strides=(1, 3, 3, 1), padding=((0, 0), (1, 0), (0, 1), (0, 0))),
    "nchw": partial(pool_maximum, window=(1, 1, 2, 2), strides=(1, 1, 1, 1)),
}
POOLS_AS_WRITTEN = {
    "rectangular": partial(pool_maximum, window=(1, 2, 3, 1)),
    "channels": partial(pool_maximum, window=(1, 2, 2, 2)),
    "batch_stride": partial(pool_maximum, strides=(2, 2, 2, 1)),
    "channel_padding": partial(pool_maximum, padding=((0, 0), (0, 0), (0, 0), (1, 0))),
    "window_dilation": partial(pool_maximum, window_dilation=(1, 2, 2, 1)),
    "base_dilation": partial(pool_maximum, base_dilation=(1, 2, 2, 1)),
}


@pytest.mark.parametrize("name", REPLACED)
def test_rewrite_replaces_supported_operation(name):
    assert analyze_function(REPLACED[name], "tuned", KERNEL, X) == (1, 0)
    text = format_jaxpr(rewrite_function(REPLACED[name], "tuned"))
    assert "conv_general_dilated" not in text
    assert "reduce_window" not in text
    assert_rewrite_is_equal(REPLACED[name])


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_rewrite_leaves_unsupported_convolution(name):
    assert analyze_function(AS_WRITTEN[name], "tuned", KERNEL, X) == (0, 1)
    assert format_jaxpr(rewrite_function(AS_WRITTEN[name], "tuned")) == format_jaxpr(AS_WRITTEN[name])


@pytest.mark.parametrize("name", AFTER_CONVOLUTION)
def test_rewrite_preserves_operation_on_feature_map(name):
    def apply(kernel, x):
        return AFTER_CONVOLUTION[name](convolve(x, kernel[:1, :1] * 3))

    assert analyze_function(apply, "tuned", KERNEL, X).replaced_count
    assert_rewrite_is_equal(apply)


@pytest.mark.parametrize("backend", ["tuned", "native"])
@pytest.mark.parametrize("name", POOLS)
def test_rewrite_pools_without_scatter_and_breaks_ties_as_xla(name, backend):
    def apply(kernel, x):
        return POOLS[name](x)

    assert "scatter" not in format_jaxpr(jax.grad(lambda k, x: rewrite_function(apply, backend)(k, x).sum(), 1))
    assert_rewrite_is_equal(apply, backend, X.round())


@pytest.mark.parametrize("name", POOLS_AS_WRITTEN)
def test_rewrite_leaves_unsupported_pooling(name):
    for backend in "tuned", "native":
        assert analyze_function(POOLS_AS_WRITTEN[name], backend, X).replaced_count == 0


def test_rewrite_keeps_layout_between_convolutions():
    def count_transposes(block_count):
        def apply(kernel, x):
            x = convolve(jnp.tile(x, 2), jnp.tile(kernel, (2, 2)))
            for _ in range(block_count):
                y = (x - x.mean((0, 1, 2))) * lax.rsqrt(x.var((0, 1, 2)) + 1e-5)
                x = x + jax.nn.gelu(jax.nn.relu(y)) + jax.nn.silu(y) + jax.nn.softplus(y)
            return x

        equations = jax.make_jaxpr(rewrite_function(apply, "tuned"))(KERNEL, X).eqns
        return sum(
            each.primitive.name == "transpose" and each.outvars[0].aval.shape == (4, 4, 4, 8) for each in equations
        )

    assert count_transposes(2) == count_transposes(0) == 2


def test_rewrite_keeps_layout_of_vmapped_channels_first_model():
    """Equinox's layers take one CHW example."""

    def apply(kernel, x):
        def apply_block(image):
            image = lax.conv(jnp.expand_dims(image, 0), kernel.transpose(3, 2, 0, 1), (1, 1), "SAME").squeeze(0)
            return pool_maximum(jax.nn.silu(image + X[0, :, :1, :1]), (1, 2, 2), (1, 1, 1), "SAME")

        return jax.vmap(lambda image: apply_block(apply_block(image)))(x)

    equations = jax.make_jaxpr(rewrite_function(apply, "tuned"))(KERNEL, X).eqns
    assert (
        sum(
            each.params.get("permutation") == (2, 3, 0, 1) and each.outvars[0].aval.shape == X.shape
            for each in equations
        )
        == 2
    )
    assert_rewrite_is_equal(apply)


@pytest.mark.parametrize("uses_jvp", [False, True])
def test_rewrite_leaves_function_whose_derivative_closes_over_intermediate(uses_jvp):
    def apply(kernel, x):
        factor = jnp.cos(jnp.float32(2))
        scale_tangent = jax.custom_jvp(lambda x: x)
        scale_tangent.defjvps(lambda tangent, *_: tangent * factor)
        return (scale_tangent if uses_jvp else make_identity(lambda gradient: gradient * factor))(convolve(x, kernel))

    assert analyze_function(apply, "tuned", KERNEL, X) == (0, 1)
    assert_rewrite_is_equal(apply)


def test_rewrite_convolves_each_shard_without_gathering_batch():
    def compute_loss(kernel, x):
        y = convolve(x, kernel)
        return convolve(pool_maximum(jax.nn.relu(y - y.mean((0, 1, 2)) + x)), kernel).sum()

    x = jax.device_put(X, NamedSharding(make_mesh(jax.devices()[:2]), BATCH_SHARDED))
    traced = jax.jit(jax.grad(rewrite_function(compute_loss, "tuned"))).trace(KERNEL, x)
    assert "shard_map" in str(traced.jaxpr)
    text = traced.lower().compile().as_text()
    assert "all-gather" not in text
    assert "all-to-all" not in text


def test_rewrite_leaves_explicitly_sharded_arrays():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    x = jax.device_put(X, NamedSharding(mesh, BATCH_SHARDED))
    with jax.set_mesh(mesh):
        assert analyze_function(convolve, "tuned", x, KERNEL) == (0, 1)


def test_rewrite_passes_static_arguments_and_outputs_through():
    def apply(x, name):
        return {"name": name.upper(), "count": 2, "absent": None, "outputs": convolve(x, KERNEL)}

    def compute_outputs(x):
        result = rewrite_function(apply, "tuned")(x, "head")
        outputs = result.pop("outputs")
        assert result == {"name": "HEAD", "count": 2, "absent": None}
        return outputs

    assert "conv_general_dilated" not in str(jax.make_jaxpr(compute_outputs)(X))
