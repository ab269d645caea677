"""An ONNX graph builder with lazy views: a reshape, transpose or slice emits no node until an operator requires it.

Shapes here are those of one example. Every tensor in the graph has an additional leading batch axis.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

Shape = tuple[int, ...]


class TensorView(NamedTuple):
    """A JAX array, as a view of the ONNX tensor `name`, whose shape is `base_shape`."""

    name: str
    base_shape: Shape
    indices: np.ndarray  # has the view's shape, and holds each element's flat index in the ONNX tensor

    def with_indices(self, indices: np.ndarray) -> "TensorView":
        return self._replace(indices=indices)

    @property
    def is_permutation(self) -> bool:
        """Whether the view contains each element of the ONNX tensor exactly once."""
        return self.indices.size == math.prod(self.base_shape) and np.bincount(self.indices.ravel()).max() == 1


type Value = TensorView | np.ndarray  # an array that does not depend on the input is a NumPy constant


def make_indices(shape: Shape) -> np.ndarray:
    """Return the row-major flat index of each element of an array of `shape`."""
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def make_identity_view(name: str, shape: Shape) -> TensorView:
    return TensorView(name, shape, make_indices(shape))


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: str | np.ndarray, name: str | None = None, **attributes: Any) -> str:
        """Add a node whose `inputs` are tensor names or constants, and return the name of its output."""
        name = name or f"{operator.lower()}_{len(self.nodes)}"
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, input_names, [name], name, **attributes))
        return name

    def materialize(self, view: TensorView) -> str:
        """Return the name of a tensor that equals `view`, using Transpose and Reshape if possible, else Gather."""
        name, shape, indices = view
        permutation = _find_axis_permutation(shape, indices)
        if permutation is None:
            return self.add_node("Gather", self._add_reshape(name, shape, (math.prod(shape),)), indices, axis=1)
        if permutation != tuple(sorted(permutation)):
            name = self.add_node("Transpose", name, perm=[0, *(axis + 1 for axis in permutation)])
        return self._add_reshape(name, tuple(shape[axis] for axis in permutation), indices.shape)

    def add_elementwise(self, operator: str, *operands: Value, **attributes: Any) -> TensorView:
        """Add an elementwise node that computes in the layout of one operand, which is then not transposed."""
        arrays = np.broadcast_arrays(*(value.indices if isinstance(value, TensorView) else value for value in operands))
        shape = arrays[0].shape
        candidates = (value for value in operands if isinstance(value, TensorView) and value.indices.shape == shape)
        layout = next((view for view in candidates if view.is_permutation), make_identity_view("", shape))
        aligned = [_convert_to_layout(array, layout) for array in arrays]
        pairs = zip(operands, aligned, strict=True)
        inputs = [self.materialize(x.with_indices(array)) if isinstance(x, TensorView) else array for x, array in pairs]
        output_shape = np.broadcast_shapes(*(array.shape for array in aligned))
        indices = np.broadcast_to(make_indices(output_shape), layout.base_shape).ravel()[layout.indices]
        return TensorView(self.add_node(operator, *inputs, **attributes), output_shape, indices)

    def _add_reshape(self, name: str, shape: Shape, new_shape: Shape) -> str:
        return name if shape == new_shape else self.add_node("Reshape", name, np.array([0, *new_shape], np.int64))

    def _add_constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def _find_axis_permutation(shape: Shape, indices: np.ndarray) -> tuple[int, ...] | None:
    """Return the transposition of `shape` whose row-major order is that of `indices`, or None if there is none."""
    permutations, identity, expected = itertools.permutations(range(len(shape))), make_indices(shape), indices.ravel()
    return next((axes for axes in permutations if np.array_equal(identity.transpose(axes).ravel(), expected)), None)


def _convert_to_layout(array: np.ndarray, layout: TensorView) -> np.ndarray:
    """Scatter `array` into the base shape of `layout`. Shrink its constant axes to size 1, which ONNX broadcasts."""
    result = np.empty(array.size, array.dtype)
    result[layout.indices] = array
    result = result.reshape(layout.base_shape)
    for axis in range(result.ndim):
        if (result == (first_slice := result.take([0], axis))).all():
            result = first_slice
    return result
