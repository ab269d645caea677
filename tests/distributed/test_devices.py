"""Process-wide behavior: platform selection, JAX configuration, compilation caches and out-of-memory errors."""

import builtins
import io
import os
import subprocess
import sys
import textwrap

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.core import compilation
from jaxdigits.distributed import devices
from jaxdigits.training import batch_loader

rng = np.random.default_rng(0)
DATA = jd.Dataset(rng.normal(size=(40, 3)), rng.integers(0, 2, 40))
RECIPE = jd.Recipe(batch_size=8, epochs=2)


def fit(**options):
    return jd.fit(RECIPE, DATA, **{"devices": 1, "platform": "cpu", "progress": False} | options)


def run_script(script, cache, **variables):
    """Run `script` in a new process without inherited JAX options. In it, `train()` fits a small model."""
    prelude = """
        import jax, numpy as np, jaxdigits as jd
        def train(recipe=None, **settings):
            data = jd.Dataset(np.arange(640).reshape(40, 4, 4) % 251, np.arange(40) % 2)
            return jd.fit(recipe or jd.Recipe(), data, batch_size=16, epochs=2, progress=False, **settings)
    """
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    environment = inherited | {"JAX_PLATFORMS": "cpu", "JAXDIGITS_CACHE": str(cache)} | variables
    script = textwrap.dedent(prelude) + textwrap.dedent(script)
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_import_changes_no_global_state_before_setup_creates_device_per_core(tmp_path):
    script = """
        import logging, os, signal, sys
        from jax._src import xla_bridge

        def get_global_state():
            return dict(os.environ), jax.config.values, list(logging.root.handlers), signal.getsignal(signal.SIGINT)

        before = get_global_state()
        from jaxdigits import *
        import jaxdigits.cli
        after = get_global_state()
        assert before[0] == after[0] and before[2:] == after[2:], (before, after)
        assert all(after[1][name] == value for name, value in before[1].items())
        assert not xla_bridge.backends_are_initialized() and "tensorflow" not in sys.modules

        from jaxdigits.distributed import devices
        devices.count_cores = lambda: 3
        setup()
        assert jax.device_count() == 3
    """
    run_script(script, tmp_path)


def test_setup_keeps_user_device_count_and_cache_directory(tmp_path):
    script = "jd.setup(); print(jax.device_count(), jax.config.jax_compilation_cache_dir)"
    flags = "--xla_force_host_platform_device_count=5"
    result = run_script(script, tmp_path, XLA_FLAGS=flags, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "custom"))
    assert result.stdout.split() == ["5", str(tmp_path / "custom")]


@pytest.mark.parametrize(
    ("variables", "statement", "expected"),
    [
        ({}, "", [2**28, 0.05]),
        ({"JAX_COMPILATION_CACHE_MAX_SIZE": "-1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1"}, "", [-1, 1]),
        ({}, "jax.config.update('jax_compilation_cache_max_size', 1000)", [1000, 0.05]),
    ],
    ids=["unset", "environment", "jax.config"],
)
def test_setup_sets_only_unset_cache_options(variables, statement, expected, tmp_path):
    script = f"""
        {statement}
        jd.setup()
        print(jax.config.jax_compilation_cache_max_size, jax.config.jax_persistent_cache_min_compile_time_secs)
    """
    assert list(map(float, run_script(script, tmp_path, **variables).stdout.split())) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are specific to Linux")
@pytest.mark.parametrize(("cpu_max", "expected"), [("max 100000", 32), ("400000 100000", 4), ("50000 100000", 1)])
def test_count_cores_respects_container_cpu_quota(cpu_max, expected, monkeypatch):
    devices.count_cores()  # completes its imports before the file system is mocked
    quota_path, real_open, real_exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists
    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
        patch.setattr(devices.psutil, "cpu_count", lambda logical: 32)
        patch.setattr(os.path, "exists", lambda path: path == quota_path or real_exists(path))
        patch.setattr(builtins, "open", lambda path: io.StringIO(cpu_max) if path == quota_path else real_open(path))
        core_count = devices.count_cores()
    assert core_count == expected


def test_late_setup_warns_once_and_loads_run_from_four_devices(tmp_path):
    run = fit(devices=4, out=tmp_path / "run")
    (tmp_path / "file").touch()
    script = f"""
        from jaxdigits.distributed import devices
        devices.count_cores = lambda: 2
        print(jax.device_count(), jd.load({str(run.path)!r}).weights_sha256)
        train(), train()
    """
    result = run_script(script, cache=tmp_path / "file")
    assert result.stdout.split() == ["1", run.weights_sha256]
    assert result.stderr.count("Call jaxdigits.setup() first") == 1
    assert result.stderr.count("The compilation cache is disabled") == 1


def test_corrupt_compilation_cache_changes_no_result(tmp_path):
    script = """
        from jaxdigits.utils.filesystem import get_cache_directory
        jd.setup()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        expected = train().weights_sha256
        entries = list(get_cache_directory("compiled").glob("*-cache"))
        assert entries
        for entry in entries:
            entry.write_bytes(entry.read_bytes()[:100])
        jax.clear_caches()
        assert train().weights_sha256 == expected
    """
    assert "Error reading persistent compilation cache" in run_script(script, tmp_path).stderr


def test_x64_changes_no_dtype(tmp_path):
    script = """
        layers = jd.Conv(2), jd.BatchNorm(), jd.Pool(), jd.Dropout(0.1)
        run = train(jd.Recipe(model=layers, augment=jd.Augment(shift=0.1)), schedule="one-cycle", devices=2)
        print(*{leaf.dtype for leaf in jax.tree.leaves(run.weights)})
    """
    assert run_script(script, tmp_path, JAX_ENABLE_X64="1", JAX_NUM_CPU_DEVICES="2").stdout.split() == ["float32"]


@pytest.mark.parametrize("platform", ["tpu", "gpu", "abacus"])
def test_fit_and_predict_reject_unavailable_platform(platform):
    if platform == jax.default_backend():
        pytest.skip(f"{platform} is available")
    with pytest.raises(jd.UserError, match=f"cannot use the {platform} platform"):
        fit(platform=platform)
    with pytest.raises(jd.UserError, match=f"cannot use the {platform} platform"):
        jd.predict(fit(), DATA, platform=platform)


@pytest.mark.parametrize("count", [0, 9])
def test_fit_rejects_device_count_out_of_range(count):
    with pytest.raises(jd.UserError, match=f"Cannot use {count} devices: choose from 1 to 8"):
        fit(devices=count)


def test_progress_title_names_device(capsys):
    fit(progress=True)
    assert "on 1 x cpu" in capsys.readouterr().err.splitlines()[0]


@pytest.mark.skipif("jax.default_backend() != 'cpu'")
def test_cpu_fallback_warns_once(monkeypatch, caplog, request):
    monkeypatch.setattr(devices, "detect_accelerators", lambda: {"tpu"})
    devices._warn_about_unused_accelerators.cache_clear()
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    fit(platform="cpu")
    assert not caplog.text
    platforms = jax.config.jax_platforms
    request.addfinalizer(lambda: jax.config.update("jax_platforms", platforms))
    jax.config.update("jax_platforms", None)
    fit(platform=None), fit(platform=None)
    assert caplog.text.count("JAX is using the CPU, not the TPU. This machine has a TPU, but no libtpu") == 1


def test_choose_mesh_requires_initialized_cluster(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(jd.UserError, match=r"jax\.distributed\.initialize"):
        devices.choose_mesh(jax.devices("cpu"), RECIPE.batch_size, jd.Learner(RECIPE, DATA).model)


@pytest.mark.parametrize("change", [{"epochs": 3}, {"seed": 1}, {"optimizer.learning_rate": 0.1}], ids=str)
def test_fit_reuses_executable_after_change_of_runtime_setting(change, caplog):
    compilation._build_compiled_steps.cache_clear()  # an earlier test may have compiled this recipe
    with jax.log_compiles():
        fit()
        assert caplog.text.count("Compiling jit(_train)") == 1
        caplog.clear()
        fit(**change)
    assert "Compiling" not in caplog.text


class OversizedModule(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.param("kernel", nn.initializers.zeros, (2**23, 2**23))
        return nn.Dense(2)(x)


def test_fit_rejects_custom_module_larger_than_memory():
    with pytest.raises(jd.UserError, match=r"Holding the weights needs at least .* narrower layers"):
        fit(model=OversizedModule(), optimizer="sgd")


@pytest.mark.parametrize(
    ("owner", "name", "setting"),
    [(jax.stages.Lowered, "compile", "batch_size"), (batch_loader, "put_on_mesh", "JAXDIGITS_RESIDENT_MB")],
    ids=["compiling", "transferring data"],
)
def test_out_of_memory_error_before_training_names_setting(owner, name, setting, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")

    compilation._build_compiled_steps.cache_clear()
    monkeypatch.setattr(owner, name, raise_out_of_memory)
    with pytest.raises(jd.UserError, match=f"ran out of memory.*{setting}"):
        fit()
