"""Translating a jaxpr to an ONNX model."""
