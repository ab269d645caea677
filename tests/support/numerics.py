"""Comparing pytrees, and the values and gradients of two functions."""

import jax
import numpy as np


def assert_trees_close(actual, expected, *, rtol=0.0, atol=0.0, scaled_atol=0.0):
    """Compare structures, shapes and values. `scaled_atol` is a fraction of each expected leaf's largest magnitude."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, leaf), expected_leaf in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        name = jax.tree_util.keystr(path)
        assert np.shape(leaf) == np.shape(expected_leaf), name
        leaf_atol = atol + scaled_atol * np.abs(np.asarray(expected_leaf)).max()
        np.testing.assert_allclose(leaf, expected_leaf, rtol, leaf_atol, equal_nan=False, err_msg=name)


def compute_value_and_vjp(function, *arguments):
    """Return the value of jitted `function`, then each argument's gradient for a fixed random cotangent."""

    def compute(*arguments):
        value, pullback = jax.vjp(function, *arguments)
        return value, *pullback(np.random.default_rng(1).normal(size=value.shape).astype("f4"))

    return jax.device_get(jax.jit(compute)(*arguments))
