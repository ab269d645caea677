"""Interrupts a run with SIGINT, resumes it on the default device and on the CPU, and prints the results as JSON.

python experiments/benchmarks/check_resume.py

Each stage has its own process. The exit status is 1 if a check fails. On a GPU, equal weights require
XLA_FLAGS=--xla_gpu_deterministic_ops=true, and equal predictions require JAX_DEFAULT_MATMUL_PRECISION=highest.
"""

import json
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

import jaxdigits as jd

RECIPE = jd.Recipe(
    "resume-check",
    (jd.Conv(8), jd.BatchNorm(), jd.Pool(), jd.Dropout(0.25), jd.Dense(32)),
    augment=jd.Augment(rotation_degrees=10, shift=0.1),
    epochs=3,
    keep_best=False,  # The final weights then depend on every step.
)
DATASET = "mnist-sample"
PROBABILITY_TOLERANCE = 1e-4


def train_model(output_directory, callback=None):
    return jd.fit(RECIPE, DATASET, out=output_directory, resume=True, devices=1, progress=False, callback=callback)


def interrupt_training(output_directory):
    """Send SIGINT to this process after the first epoch."""
    with suppress(KeyboardInterrupt):
        train_model(output_directory, lambda _: signal.raise_signal(signal.SIGINT))


def complete_training(output_directory):
    run = train_model(output_directory)
    summary = {key: run.to_dict()[key] for key in ("device_kind", "steps", "resumed_from_step", "weights_sha256")}
    return summary | {"test_accuracy": run.test.accuracy}


def predict_probabilities(run_directory):
    images = jd.load_data(DATASET).splits["test"].x
    return jd.predict(jd.load(run_directory), images).probabilities


def call_on_platform(platform, function, *arguments):
    jax.config.update("jax_platforms", platform)
    return function(*arguments)


def run_stages(directory):
    """Return each run's summary and the outcome of each check."""
    with ProcessPoolExecutor(3, max_tasks_per_child=1) as executor:
        uninterrupted = executor.submit(complete_training, directory / "uninterrupted")
        executor.submit(interrupt_training, directory / "resumed").result()
        shutil.copytree(directory / "resumed", directory / "resumed_on_cpu")
        resumed_on_cpu = executor.submit(call_on_platform, "cpu", complete_training, directory / "resumed_on_cpu")
        resumed = executor.submit(complete_training, directory / "resumed").result()
        expected = executor.submit(predict_probabilities, directory / "resumed")
        actual = executor.submit(call_on_platform, "cpu", predict_probabilities, directory / "resumed")
        max_difference = float(np.abs(actual.result() - expected.result()).max())
    runs = {"uninterrupted": uninterrupted.result(), "resumed": resumed, "resumed_on_cpu": resumed_on_cpu.result()}
    step_count = runs["uninterrupted"]["steps"]
    checks = {
        f"{name}_from_intermediate_step": 0 < runs[name]["resumed_from_step"] < runs[name]["steps"] == step_count
        for name in ("resumed", "resumed_on_cpu")
    }
    checks["weights_equal_uninterrupted"] = resumed["weights_sha256"] == runs["uninterrupted"]["weights_sha256"]
    checks["cpu_predictions_match"] = max_difference <= PROBABILITY_TOLERANCE
    return {"runs": runs, "max_probability_difference": max_difference, "checks": checks}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        results = run_stages(Path(temporary_directory))
    print(json.dumps(results, indent=1))
    sys.exit(not all(results["checks"].values()))
