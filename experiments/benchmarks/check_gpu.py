"""Runs the benchmark, the resume check and the tests on one GPU, within a total timeout. Needs PyTorch with CUDA.

python experiments/benchmarks/check_gpu.py [--out runs/gpu] [--timeout 590] [-- PYTEST_ARGUMENT ...]

It writes summary.json, a log for each stage, and the benchmark's results.json, results.md and results.png.
The exit status is 1 if a stage fails or times out. The default timeout assumes 16 CPU cores for compilation.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
BENCHMARK_TIMEOUT_FRACTION = 0.6
# Processes share the GPU's memory, and comparisons with references need float32 matmuls and deterministic reductions.
TEST_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "XLA_FLAGS": "--xla_gpu_deterministic_ops=true",
}


def run_stage(arguments, log_path, timeout, environment):
    """Run Python with `arguments`, and return its status and duration. A timeout kills its process group."""
    start_time = time.monotonic()
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=REPOSITORY_ROOT,
            env=os.environ | environment,
            stdout=log_file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        status = "failed" if process.wait(timeout) else "passed"
    except subprocess.TimeoutExpired:
        status = "timeout"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return {"status": status, "seconds": round(time.monotonic() - start_time, 1)}


def run_stages(output_directory, timeout, pytest_arguments):
    """Run the benchmark alone, then the resume check and the tests concurrently. Return each stage's outcome."""
    deadline = time.monotonic() + timeout
    benchmark = run_stage(
        ["experiments/benchmarks/compare_frameworks.py", "gpu-steps", "--out", output_directory],
        output_directory / "benchmark.log",
        BENCHMARK_TIMEOUT_FRACTION * timeout,
        {},
    )
    with ThreadPoolExecutor(1) as executor:
        remaining_seconds = deadline - time.monotonic()
        resume = executor.submit(
            run_stage,
            ["experiments/benchmarks/check_resume.py"],
            output_directory / "resume.log",
            remaining_seconds,
            TEST_ENVIRONMENT,
        )
        tests = run_stage(
            ["-m", "pytest", "--verbose", f"--numprocesses={os.cpu_count()}", *pytest_arguments],
            output_directory / "tests.log",
            remaining_seconds,
            TEST_ENVIRONMENT,
        )
    return {"benchmark": benchmark, "resume": resume.result(), "tests": tests}


def get_gpu_name():
    """Query JAX in a subprocess, so that this process allocates no GPU memory. Exit if JAX has no GPU."""
    source = "import jax; print(jax.devices('gpu')[0].device_kind)"
    query = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    if query.returncode:
        sys.exit("jax.devices('gpu') failed. Run `jaxdigits devices` for the cause.")
    return query.stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", dest="output_directory", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--timeout", type=float, default=590, help="seconds, for all stages together")
    parser.add_argument("pytest_arguments", nargs="*")
    options = parser.parse_args()
    gpu_name, output_directory = get_gpu_name(), options.output_directory.absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    stages = run_stages(output_directory, options.timeout, options.pytest_arguments)
    summary = json.dumps({"gpu": gpu_name, "stages": stages}, indent=1)
    (output_directory / "summary.json").write_text(summary + "\n")
    print(summary)
    sys.exit(any(stage["status"] != "passed" for stage in stages.values()))


if __name__ == "__main__":
    main()
