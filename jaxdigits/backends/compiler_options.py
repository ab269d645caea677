"""The XLA options of our own programs. They are passed to `jax.jit`, so they affect no other program."""

from typing import Any

import jax

_DEFAULT_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION"
# Before this version, a cached executable with a captured convolution fails to launch, and a captured loop can race.
_FIRST_VERSION_TO_CAPTURE_LOOPS = (0, 12, 2)


def get_compiler_options(platform: str, *, deterministic: bool = False, cuda_graph: bool = False) -> dict[str, Any]:
    """Return the options for `platform`. The keywords are the recipe settings of the same names."""
    if platform != "gpu":
        return {"xla_cpu_prefer_vector_width": 512} if platform == "cpu" else {}
    options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if deterministic else {}
    if cuda_graph:
        captures_loops = jax.__version_info__ >= _FIRST_VERSION_TO_CAPTURE_LOOPS
        commands = _DEFAULT_COMMANDS + ",CONVOLUTION,WHILE" * captures_loops  # this list replaces XLA's default
        options |= {"xla_gpu_enable_command_buffer": commands, "xla_gpu_graph_min_graph_size": 1}
    return options
