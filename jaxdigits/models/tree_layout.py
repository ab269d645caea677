"""Converting an arbitrary pytree to and from Flax variables: nested dicts of arrays, which a checkpoint can store."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.tree_util import KeyPath, keystr

from jaxdigits import prng
from jaxdigits.errors import UserError
from jaxdigits.models.protocol import Variables

VariablePath = tuple[str, ...]  # the collection, then the names within it


class _StoredLeaf(NamedTuple):
    path: VariablePath
    array_type: Any  # a ShapeDtypeStruct


class TreeLayout:
    """The structure and the static leaves of a pytree, and the variable path of each other leaf.

    Args:
        tree: A pytree, whose arrays may be tracers.
        get_variable_path: Maps a leaf's key path and the leaf to its variable path, or to None if it is static.
    """

    def __init__(self, tree: Any, get_variable_path: Callable[[KeyPath, Any], VariablePath | None]) -> None:
        def describe_leaf(key_path: KeyPath, leaf: Any) -> Any:
            if (path := get_variable_path(key_path, leaf)) is None:
                return leaf
            array = jnp.asarray(leaf)
            if path[0] == "params" and not jnp.issubdtype(array.dtype, jnp.inexact):  # it has no gradient
                path = "constants", *path[1:]
            return _StoredLeaf(path, jax.ShapeDtypeStruct(array.shape, array.dtype))

        leaves, self._structure = jax.tree.flatten_with_path(tree)
        self._leaves = {format_key_path(key_path): describe_leaf(key_path, leaf) for key_path, leaf in leaves}

    def to_variables(self, tree: Any) -> Variables:
        """Return the stored leaves of `tree`, in their original dtypes. Leaves that it has gained are ignored."""
        leaves = {format_key_path(key_path): leaf for key_path, leaf in jax.tree.leaves_with_path(tree)}
        arrays = {}
        for names, leaf in self._leaves.items():
            if isinstance(leaf, _StoredLeaf):
                expected, actual = leaf.array_type.shape, jnp.shape(leaves[names]) if names in leaves else "absent"
                if actual != expected:
                    raise UserError(
                        f"A model's state must keep its structure and shapes, but {'.'.join(leaf.path)} had shape "
                        f"{expected} at initialization and is {actual} after a training step."
                    )
                arrays[leaf.path] = jnp.asarray(leaves[names], leaf.array_type.dtype)
        return traverse_util.unflatten_dict(prng.unwrap_keys(arrays))

    def to_tree(self, variables: Variables) -> Any:
        arrays = traverse_util.flatten_dict(variables)
        leaves = (
            prng.wrap_keys(jnp.asarray(arrays[leaf.path]), leaf.array_type) if isinstance(leaf, _StoredLeaf) else leaf
            for leaf in self._leaves.values()
        )
        return jax.tree.unflatten(self._structure, leaves)


def format_key_path(key_path: KeyPath) -> VariablePath:
    return tuple(keystr((key,), simple=True) for key in key_path)
