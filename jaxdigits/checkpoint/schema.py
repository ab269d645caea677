"""The keys of run format 1. They are spelled out here, so that renaming a Python field cannot change a stored run.

Below these keys, arrays are named by the model's variable names and by Optax's state fields. A recipe is stored under
the names of its settings, which are public.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdigits.core.data_spec import DataSpec
from jaxdigits.core.train_state import Carry, State, Weights
from jaxdigits.errors import UserError
from jaxdigits.preprocessing.input_spec import InputSpec, StrokeStatistics
from jaxdigits.preprocessing.normalization import Affine, Scaling
from jaxdigits.utils.hashing import Arrays

EVALUATION_KEYS = ("outputs", "targets", "losses", "seen")

# The stored key of each field, in field order. So a field may be renamed, but not moved.
_KEYS: dict[type, tuple[str, ...]] = {
    Affine: ("shift", "scale"),
    Scaling: ("inputs", "targets"),
    Weights: ("params", "stats", "scaling"),
    State: ("params", "stats", "scaling", "optimizer", "rate", "step", "key", "average"),
    Carry: ("state", "totals"),
    StrokeStatistics: ("strokes", "background", "ink", "extent", "stroke_width"),
    InputSpec: ("shape", "columns", "resize", "dtype", "low", "high", "target", "framing", "resizes_arrays"),
    DataSpec: ("inputs", "classes", "examples"),
}


def encode_value(value: Any) -> Any:
    """Replace the instances of our classes in `value` by dicts with the stored keys."""
    if type(value) not in _KEYS:
        return value
    return {key: encode_value(getattr(value, name)) for name, key in _get_keys_by_field(type(value)).items()}


def decode_value(template: Any, stored: Any) -> Any:
    """Invert `encode_value(template)`, with the leaves of `stored`."""
    if type(template) not in _KEYS:
        return stored
    keys = _get_keys_by_field(type(template))
    return type(template)(**{name: decode_value(getattr(template, name), stored[key]) for name, key in keys.items()})


def decode_data_spec(record: Mapping[str, Any]) -> DataSpec:
    def decode(cls: type, record: Mapping[str, Any], **decoded: Any) -> Any:
        values = {key: tuple(value) if isinstance(value, list) else value for key, value in record.items()} | decoded
        return cls(**{name: values[key] for name, key in _get_keys_by_field(cls).items() if key in values})

    framing = record["inputs"]["framing"]
    inputs = decode(InputSpec, record["inputs"], framing=framing and decode(StrokeStatistics, framing))
    return decode(DataSpec, record, inputs=inputs)


def decode_scaling(arrays: Arrays) -> Scaling:
    sides = ([arrays[f"weights.scaling.{side}.{key}"] for key in _KEYS[Affine]] for side in _KEYS[Scaling])
    return Scaling(*(Affine(*values) for values in sides))


def flatten_tree(tree: Any) -> Arrays:
    """Return the leaves of a NumPy pytree by dotted path."""
    return {_format_path(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def restore_tree[T](template: T, arrays: Arrays, prefix: str) -> T:
    """Invert `flatten_tree({prefix: encode_value(template)})`. Raises `UserError` if a shape or dtype differs."""
    leaves, structure = jax.tree.flatten_with_path({prefix: encode_value(template)})
    expected = {_format_path(path): leaf for path, leaf in leaves}
    stored = {name: array for name, array in arrays.items() if name.startswith(f"{prefix}.")}
    stored |= {name: np.zeros(leaf.shape, leaf.dtype) for name, leaf in expected.items() if 0 in leaf.shape}
    old, new = ({name: f"{leaf.dtype} {leaf.shape}" for name, leaf in each.items()} for each in (stored, expected))
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            change = f"{name} was {old.get(name, 'absent')}, and now is {new.get(name, 'absent')}"
            raise UserError(f"The run was trained with another model or optimizer: {change}. Pass the same ones.")
    return decode_value(template, jax.tree.unflatten(structure, [stored[name] for name in expected])[prefix])


def _get_keys_by_field(cls: type) -> dict[str, str]:
    return dict(zip(cls.__match_args__, _KEYS[cls], strict=True))  # type: ignore[attr-defined]


def _format_path(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
