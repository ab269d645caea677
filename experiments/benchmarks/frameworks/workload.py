"""A recipe's JSON data, converted for the baseline frameworks: a flat list of layers, and synthetic examples."""

import math

import numpy as np


def list_layers(recipe):
    """Include the output layer, flattening and activations. Pooling precedes the activation, which is cheaper."""
    output_dim = 1 if recipe["task"] == "binary" else recipe["usual_classes"]
    output_layer = {"kind": "dense", "units": output_dim, "activation": "none"}
    return expand_layers([*recipe["model"], output_layer], is_flat=len(recipe["usual_shape"]) == 1)


def expand_layers(model, *, is_flat=False):
    layers = []
    for layer in model:
        if layer["kind"] in ("dense", "flatten") and not is_flat:
            layers.append({"kind": "flatten"})
            is_flat = True
        if layer["kind"] == "pool" and layers and layers[-1]["kind"] == "activation":
            layers.insert(-1, layer)
        elif layer["kind"] != "flatten":
            layers.append(layer | {"is_flat": is_flat})
        if layer.get("activation", "none") != "none":
            layers.append({"kind": "activation", "name": layer["activation"]})
    return layers


def has_convolution(recipe):
    return any(layer["kind"] == "conv" for layer in recipe["model"])


def generate_images(recipe, count):
    return np.random.default_rng(0).integers(256, size=(count, *recipe["usual_shape"]), dtype=np.uint8)


def generate_batches(recipe):
    """Return normalized, batched inputs and labels. The timing of jaxdigits includes this work."""
    batch_size, shape = recipe["batch_size"], recipe["usual_shape"]
    count = max(2, min(128, 2**23 // (batch_size * math.prod(shape))))
    x = generate_images(recipe, count * batch_size).reshape(count, batch_size, *shape) / np.float32(255)
    y = np.random.default_rng(1).integers(recipe["usual_classes"], size=(count, batch_size), dtype=np.int32)
    return x, y[..., None].astype(np.float32) if recipe["task"] == "binary" else y
