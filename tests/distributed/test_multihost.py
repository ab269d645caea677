"""Two real processes on loopback, with two devices each, against one process. As a script, it runs one host."""

import errno
import json
import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxdigits as jd
from jaxdigits.checkpoint import orbax_io, serialization
from jaxdigits.training.job import SaveError

rng = np.random.default_rng(0)
X, Y = rng.integers(0, 256, (61, 6, 6, 1), np.uint8), rng.integers(0, 3, 61)
DATA = jd.Dataset(X, Y)
RECIPE = jd.Recipe(
    model=(jd.Dense(8), jd.BatchNorm(), jd.Dropout(0.3)),
    optimizer=jd.Optimizer("sgd", 0.05),
    augment=jd.Augment(shift=0.2),
    batch_size=8,
    epochs=2,
    keep_best=False,
)


def collect_storage_errors(index, directory):
    full_disk = mock.patch.object(serialization, "write_checkpoint", side_effect=OSError(errno.ENOSPC, ""))
    with (
        full_disk if index == 0 else nullcontext(),
        pytest.raises(SaveError) as failed_save,
    ):
        jd.fit(RECIPE, DATA, out=directory / "full", checkpoint_interval=0, progress=False)
    with (
        mock.patch.object(orbax_io, "restore_arrays", side_effect=OSError(errno.EIO, "")) if index else nullcontext(),
        pytest.raises(jd.UserError) as failed_read,
    ):
        jd.fit(RECIPE, DATA, out=directory / "resident", resume=True)
    with pytest.raises(jd.UserError) as unshared_directory:
        jd.fit(RECIPE, DATA, out=directory / ("resident", "empty")[index], resume=True)
    return [str(failure.value) for failure in (failed_save, failed_read, unshared_directory)]


def run_host(index, address, directory):
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    jd.fit(RECIPE, DATA, epochs=1, out=directory / "resident")
    resumed = jd.fit(RECIPE, DATA, out=directory / "resident", resume=True)
    os.environ["JAXDIGITS_RESIDENT_MB"] = "100" if index else "0"  # if one host must stream, all do
    streamed = jd.fit(RECIPE, DATA, out=directory / "streamed", checkpoint_interval=0)
    result = {"resident": resumed.to_dict(), "streamed": streamed.to_dict(), "argument_errors": []}
    result["probabilities"] = jd.predict(streamed, X[:5]).probabilities.tolist()
    for data, settings in (
        (jd.Dataset(X[index::2], Y[index::2]), {}),
        (DATA, {"seed": index}),
        (DATA, {"batch_size": 7}),
    ):
        with pytest.raises(jd.UserError) as failure:
            jd.fit(RECIPE, data, **settings)
        result["argument_errors"].append(str(failure.value))
    result["storage_errors"] = collect_storage_errors(index, directory)
    (directory / f"{index}.json").write_text(json.dumps(result))


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def build_environment():
    environment = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    return environment | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hosts")
    address, environment = find_free_address(), build_environment()
    processes = []
    try:
        for index in "01":
            with (directory / f"{index}.log").open("w") as log:
                command = [sys.executable, __file__, index, address, directory]
                processes.append(subprocess.Popen(command, env=environment, stderr=log))
        for index, process in enumerate(processes):
            assert process.wait(180) == 0, (directory / f"{index}.log").read_text()
    finally:
        for process in processes:
            process.kill()
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return [json.loads((directory / f"{index}.json").read_text()) for index in "01"]


@pytest.fixture(scope="module")
def reference():
    return jd.fit(RECIPE, DATA, devices=1, platform="cpu", progress=False)


@pytest.mark.parametrize("name", ["resident", "streamed"])
def test_two_hosts_match_single_process_weights(name, directory, results, reference):
    saved = jd.load(directory / name)
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), saved.weights, reference.weights)
    for result in results:
        assert (result[name]["devices"], result[name]["weights_sha256"]) == (4, saved.weights_sha256)
        assert result[name]["validation"]["loss"] == pytest.approx(reference.validation.loss, rel=1e-4)


def test_hosts_resume_to_identical_weights(results):
    assert [result["resident"]["resumed_from_step"] for result in results] == [7, 7]
    assert results[0]["resident"]["weights_sha256"] == results[0]["streamed"]["weights_sha256"]


def test_predict_returns_all_examples_on_each_host(results, reference):
    for result in results:
        np.testing.assert_allclose(
            result["probabilities"], jd.predict(reference, X[:5], platform="cpu").probabilities, atol=1e-5
        )


def test_only_process_0_shows_progress(directory):
    first, second = ((directory / f"{index}.log").read_text() for index in "01")
    assert "on 4 x cpu" in first and "epoch 2" in first
    assert "Training" not in second and "epoch" not in second


def test_inconsistent_arguments_raise_on_all_hosts(results):
    for result in results:
        data, seed, batch = result["argument_errors"]
        assert "differ in their data" in data and "differ in their recipes" in seed and "batch_size=7" in batch


def test_storage_error_on_one_host_raises_on_all(results):
    for result in results:
        failed_save, failed_read, unshared_directory = result["storage_errors"]
        assert "No space left" in failed_save and "Input/output error" in failed_read
        assert "differ in their checkpoints" in unshared_directory


def test_distributed_flag_joins_cluster(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    address = find_free_address()
    environment = build_environment() | {
        "JAX_COORDINATOR_ADDRESS": address,
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "JAX_NUM_PROCESSES": "2",
    }
    arguments = ["mnist-linear", "--data=data.npz", "--epochs=1", "--set=batch_size=8", "--distributed", "--json"]
    start_process = partial(subprocess.Popen, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    command = [sys.executable, "-m", "jaxdigits", "train", *arguments]
    processes = [start_process(command, env=environment | {"JAX_PROCESS_ID": index}) for index in "01"]
    try:
        first, second = (json.loads(process.communicate(timeout=180)[0]) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert (first["devices"], first["path"]) == (4, second["path"])
    assert first["weights_sha256"] == second["weights_sha256"] == jd.load(first["path"]).weights_sha256


if __name__ == "__main__":
    run_host(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
