import jax
import pytest

from jaxdigits.backends.compiler_options import get_compiler_options


def test_gpu_has_no_options_by_default():
    assert get_compiler_options("gpu") == get_compiler_options("tpu", deterministic=True, cuda_graph=True) == {}


def test_xla_accepts_gpu_options():
    options = get_compiler_options("gpu", deterministic=True, cuda_graph=True)
    assert "xla_gpu_deterministic_ops" in options
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2  # XLA rejects an unknown name or value


@pytest.mark.parametrize(("version", "is_captured"), [((0, 11, 2), False), ((0, 12, 1), False), ((0, 12, 2), True)])
def test_cuda_graph_captures_loops_and_convolutions_only_where_safe(version, is_captured, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    commands = get_compiler_options("gpu", cuda_graph=True)["xla_gpu_enable_command_buffer"].split(",")
    assert ("WHILE" in commands, "CONVOLUTION" in commands) == (is_captured, is_captured)
