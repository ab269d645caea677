"""Reading timm's ResNet weights, from a directory or the Hugging Face hub, into the built-in layers."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import get_args

import jax
import numpy as np

from jaxdigits.errors import UserError
from jaxdigits.layers import Dense, Layer
from jaxdigits.layers.graph import LayerNode, infer_shapes
from jaxdigits.models.protocol import Variables
from jaxdigits.models.resnet import Architecture, Backbone, build_resnet
from jaxdigits.models.sequential import Network
from jaxdigits.utils.filesystem import PathLike
from jaxdigits.utils.optional_dependencies import import_optional

Tensors = dict[str, np.ndarray]

_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
# The commits of the default weights, so that a recipe and a seed give the same run after an upstream change.
_PINNED_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_TIMM_NAMES = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_SUPPORTED = f"Use timm's {' or '.join(get_args(Architecture))}, such as {Backbone.weights}."


def pretrained(weights: PathLike = Backbone.weights, *, classifier: bool = True) -> tuple[Network, Variables]:
    """Load a pretrained ResNet-18 or ResNet-50 as a Flax module.

    Args:
        weights: A directory that contains timm's `model.safetensors`, or a model name on the Hugging Face hub.
        classifier: Whether the module returns (N, 1000) logits, rather than (N, F) pooled features.

    Returns:
        The module and its variables. It takes (N, H, W, 3) images, normalized by ImageNet's statistics.

    Raises:
        UserError: The weights cannot be read, or have an unsupported architecture.
    """
    source = os.fspath(weights)
    architecture, tensors = _read_weights(source)
    head = (Dense(len(_get_tensor(tensors, "fc.bias", source)), "none"),) if classifier else ()
    layers = (*build_resnet(architecture), *head)
    return Network(layers), _convert_tensors(tensors, layers, source)


def load_backbone_variables(backbone: Backbone, channels: int) -> Variables:
    """Load the variables for RGB images, or for grayscale ones, whose one channel stands for all three."""
    if channels not in (1, 3):
        raise UserError(f"A pretrained backbone needs grayscale or RGB images, got {channels} channels.")
    _, tensors = _read_weights(backbone.weights, backbone.layers)
    variables = _convert_tensors(tensors, backbone.layers, backbone.weights)
    if channels == 1:
        stem = variables["params"]["Conv_0"]
        stem["kernel"] = stem["kernel"].sum(axis=2, keepdims=True)
    return variables


def _read_weights(source: str, expected_layers: tuple[Layer, ...] | None = None) -> tuple[Architecture, Tensors]:
    """Read a local directory or file, or a hub model, whose config is validated before its weights are downloaded."""
    safetensors, path = import_optional("safetensors.numpy", "pretrained"), Path(source).expanduser()
    is_local = os.path.lexists(path)
    declared = _read_declared_architecture(path / _CONFIG if is_local else _fetch_hub_file(source, _CONFIG), source)
    if declared:
        _validate_architecture(declared, source, expected_layers)
    weights_path = (path / _WEIGHTS if path.is_dir() else path) if is_local else _fetch_hub_file(source, _WEIGHTS)
    if weights_path is None:
        raise UserError(f"The Hugging Face model {source} has no {_WEIGHTS}. {_SUPPORTED}")
    try:
        tensors = safetensors.load_file(weights_path)
    except Exception as error:  # safetensors has its own exception class
        hint = f"It must hold timm's {_WEIGHTS}." if is_local else f"Delete {weights_path} to download it again."
        raise UserError(f"Cannot read the weights in {source}: {error}. {hint}") from None
    architecture: Architecture = "resnet50" if "layer1.0.conv3.weight" in tensors else "resnet18"
    if declared not in (None, architecture):
        raise UserError(f"The {_CONFIG} of {source} declares a {declared}, but its weights do not match. {_SUPPORTED}")
    _validate_architecture(architecture, source, expected_layers)
    return architecture, tensors


def _read_declared_architecture(config_path: Path | None, source: str) -> str | None:
    """Return the architecture in a timm or Transformers config. Some timm variants differ in nothing else."""
    if config_path is None or not config_path.is_file():
        return None
    try:
        config = json.loads(config_path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read the {_CONFIG} of {source}: {error}.") from None
    if not isinstance(config, dict):
        return None
    return config.get("architecture") or (f"Transformers {config['model_type']}" if "model_type" in config else None)


def _validate_architecture(architecture: str, source: str, expected_layers: tuple[Layer, ...] | None) -> None:
    if architecture not in get_args(Architecture):
        raise UserError(f"{source} holds a {architecture}. {_SUPPORTED}")
    if expected_layers and build_resnet(architecture) != expected_layers:
        raise UserError(f"{source} holds a {architecture}. Set backbone.architecture={architecture}.")


def _fetch_hub_file(repo_id: str, filename: str) -> Path | None:
    """Return the cached file, downloading it only on a cache miss. Returns None if the repository lacks it."""
    hub, revision = import_optional("huggingface_hub", "pretrained"), _PINNED_REVISIONS.get(repo_id)
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError

    try:
        if (cached := hub.try_to_load_from_cache(repo_id, filename, revision=revision)) is not None:
            return Path(cached) if isinstance(cached, str) else None  # the cache also records absent files
        # hf_hub_download retries an unresponsive host for minutes, so one request with a timeout comes first.
        # It is left to retry or report an HTTP error status.
        with suppress(HfHubHTTPError):
            url = hub.hf_hub_url(repo_id, filename, revision=revision)
            hub.get_hf_file_metadata(url, timeout=HF_HUB_ETAG_TIMEOUT)
        return Path(hub.hf_hub_download(repo_id, filename, revision=revision))
    except Exception as error:  # the client propagates the exceptions of its HTTP library
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        message = f"{repo_id} is not a local directory, and its download from the Hugging Face hub failed: {reason}."
        hint = f"Check the name and the network, or pass a directory that contains its {_WEIGHTS}."
        raise UserError(f"{message} {hint}") from None


def _convert_tensors(tensors: Tensors, layers: tuple[Layer, ...], source: str) -> Variables:
    """Return the variables of `layers`. Only the classifier's `tensors` may remain unused."""
    shape = (224, 224, 3)
    variables = jax.eval_shape(Network(layers).init, jax.random.key(0), jax.ShapeDtypeStruct((1, *shape), "f4"))
    modules, unused = dict(_map_timm_names(infer_shapes(layers, shape))), set(tensors)

    def convert(path: jax.tree_util.KeyPath, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        _, layer, kind = (entry.key for entry in path)
        if kind == "count":
            return np.zeros((), np.float32)
        name = f"{modules[layer]}.{_TIMM_NAMES[kind]}"
        unused.discard(name)
        tensor = _get_tensor(tensors, name, source)
        array = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor.T
        if array.shape != expected.shape:
            raise UserError(f"{source} has another architecture: {name} has the shape {tensor.shape}. {_SUPPORTED}")
        return np.ascontiguousarray(array, np.float32)

    variables = jax.tree.map_with_path(convert, variables)
    for name in sorted(unused):
        if not name.startswith("fc.") and not name.endswith("num_batches_tracked"):
            raise UserError(f"{source} has another architecture: it also has {name}. {_SUPPORTED}")
    return variables


def _get_tensor(tensors: Tensors, name: str, source: str) -> np.ndarray:
    if name not in tensors:
        raise UserError(f"{source} has another architecture: it has no {name}. {_SUPPORTED}")
    return tensors[name]


def _map_timm_names(nodes: list[LayerNode]) -> Iterator[tuple[str, str]]:
    """Yield the name of each layer with parameters, and its name in timm."""
    yield from {"Conv_0": "conv1", "BatchNorm_0": "bn1", "Dense_0": "fc"}.items()
    stage, number = 1, 0
    for index, block in enumerate(p for p in nodes if p.branches):
        body, shortcut = block.branches
        if index and shortcut:
            stage, number = stage + 1, 0
        prefix, number = f"layer{stage}.{number}", number + 1
        yield from ((p.name, f"{prefix}.{('conv', 'bn')[i % 2]}{i // 2 + 1}") for i, p in enumerate(body))
        yield from ((p.name, f"{prefix}.downsample.{i}") for i, p in enumerate(shortcut))
