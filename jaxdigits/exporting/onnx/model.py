"""Building an ONNX model from a JAX function, and running it in ONNX Runtime."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
from onnx import helper

from jaxdigits import __version__
from jaxdigits.exporting.onnx.graph_builder import GraphBuilder, TensorView, make_identity_view
from jaxdigits.exporting.onnx.translation_rules import UnsupportedOperationError, translate_jaxpr

OPSET = 19  # the first with dilated AveragePool; supported since ONNX Runtime 1.15


def serialize_onnx(predict_example: Callable[[jax.Array], jax.Array], metadata: dict[str, Any]) -> bytes:
    """Translate a function of one example to a batched ONNX model, or raise `UnsupportedOperationError`."""
    input_spec, output_spec, classes = metadata["input"], metadata["output"], metadata["classes"]
    shape, graph = tuple(input_spec["shape"]), GraphBuilder()
    jaxpr = jax.make_jaxpr(predict_example)(jax.ShapeDtypeStruct(shape, input_spec["dtype"]))
    (result,) = translate_jaxpr(graph, jaxpr, [make_identity_view(input_spec["name"], shape)])
    if not isinstance(result, TensorView):
        raise UnsupportedOperationError("an output that does not depend on the input")
    output_name = graph.add_node("Identity", graph.materialize(result), name=output_spec["name"])
    outputs = [_make_value_info(**output_spec)]
    if classes:
        labels = np.array(classes, np.int64 if isinstance(classes[0], int) else object)
        graph.add_node("Gather", labels, graph.add_node("ArgMax", output_name, axis=1, keepdims=0), name="label")
        outputs.append(_make_value_info("label", labels.dtype, []))
    if sum(len(constant.raw_data) for constant in graph.constants) > onnx.checker.MAXIMUM_PROTOBUF:
        raise UnsupportedOperationError("more than 2 GB of weights")

    model = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "predict", [_make_value_info(**input_spec)], outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="jaxdigits",
        producer_version=__version__,
    )
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()


def run_onnx(model: bytes, batch: np.ndarray) -> np.ndarray:
    """Return the first output of `model` on `batch`, or raise `UnsupportedOperationError`."""
    try:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        return session.run(None, {session.get_inputs()[0].name: batch})[0]
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise UnsupportedOperationError(f"an operation that ONNX Runtime rejects ({error})") from error


def _make_value_info(name: str, dtype: str | np.dtype, shape: list[int], **_: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])
