"""Backends execute a sequence of layers faster than `layers.graph.apply_layers`, with the same mathematics."""

from typing import Literal, Protocol

from jax import Array

from jaxdigits.backends.accelerator import executor as accelerator_executor
from jaxdigits.backends.cpu import executor as cpu_executor
from jaxdigits.distributed.sharding import BatchSharding
from jaxdigits.layers import Context
from jaxdigits.layers.graph import LayerArrays, Nodes

BackendName = Literal["tuned", "native"]  # the values of `lowering` in a run's environment


class Backend(Protocol):
    def apply_layers(self, nodes: Nodes, arrays: LayerArrays, x: Array, context: Context) -> tuple[Array, LayerArrays]:
        """Return the output and the updated state. `x` and the output have the batch axis first."""

    def uses_xla_convolution(self, nodes: Nodes) -> bool:
        """Return whether any of `nodes` needs the gradient of XLA's convolution."""

    def find_preaveraged_layers(self, nodes: Nodes, sharding: BatchSharding) -> set[str]:
        """Return the layers whose kernel gradient `apply_layers` averages over devices itself."""


BACKENDS: dict[BackendName, Backend] = {"tuned": cpu_executor, "native": accelerator_executor}


def is_accelerator(platform: str) -> bool:
    """Return whether the device runs beside the host, so that host work should overlap with it and never block it."""
    return platform != "cpu"


def select_backend(platform: str, precision: str = "float32") -> BackendName:
    """Select by a fixed rule, so that a seed gives one result. Winograd is too inexact in half precision."""
    return "tuned" if platform == "cpu" and precision == "float32" else "native"
