"""Benchmarks jaxdigits against PyTorch, Keras and plain Flax, on Linux. Install the `peers` dependency group first.

python experiments/benchmarks/compare_frameworks.py steps [NAME ...] [--peers torch flax]
python experiments/benchmarks/compare_frameworks.py gpu-steps [NAME ...] [--parallel-cases N]
python experiments/benchmarks/compare_frameworks.py gpu-large [resnet18 | cifar-wide]
python experiments/benchmarks/compare_frameworks.py untuned | predict | augment | own-module
python experiments/benchmarks/compare_frameworks.py race --data DIRECTORY_OF_GZIPPED_MNIST_FILES

Each configuration has its own process, and their short rounds are interleaved. Compilation caches start empty.
Suites with the same --out directory share its results.json, results.md and results.png.
"""

import argparse
import itertools
import math
import os
import sys
import tempfile
from pathlib import Path

from frameworks import report
from frameworks.report import CNNS, JAXDIGITS
from frameworks.scheduler import Job, measure_interleaved, measure_with_parallel_compilation

import jaxdigits as jd
from jaxdigits import BatchNorm, Conv, Dense, Pool
from jaxdigits.models.resnet import build_resnet

# Each configuration's runner module, arguments and environment.
CONFIGURATIONS = {
    JAXDIGITS: ("jaxdigits_runner", {}, {}),
    "jaxdigits-bf16": ("jaxdigits_runner", {"precision": "bfloat16"}, {}),
    "torch": ("torch_runner", {}, {}),
    "torch-bf16": ("torch_runner", {"bf16": True}, {}),
    "torch-compile": ("torch_runner", {"compiled": True}, {}),
    "torch-compile-bf16": ("torch_runner", {"compiled": True, "bf16": True}, {}),
    "torch-graph": ("torch_runner", {"compiled": True, "cuda_graph": True}, {}),
    "torch-graph-bf16": ("torch_runner", {"compiled": True, "cuda_graph": True, "bf16": True}, {}),
    "keras-tensorflow": ("keras_runner", {}, {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"}),
    "keras-jax": ("keras_runner", {}, {"KERAS_BACKEND": "jax", "TF_CPP_MIN_LOG_LEVEL": "2"}),
    "flax": ("flax_runner", {}, {}),
}
UNTUNED_RECIPES = {
    "color-40x56": jd.recipe("mnist-cnn", usual_shape=(40, 56, 3)),
    "photos-96": jd.recipe("cats-dogs", usual_shape=(96, 96, 3), image_size=(96, 96)),
    "other-widths": jd.recipe("mnist-cnn", model=(Conv(20), Conv(44), Pool(), Conv(72), Pool(), Dense(200))),
    "batch-37": jd.recipe("mnist-cnn", batch_size=37),
    "padded-5x5": jd.recipe(
        "mnist-cnn", model=(Conv(32, 5, padding="same"), Pool(), Conv(48, 5, padding="same"), Pool(), Dense(256))
    ),
    "strided": jd.recipe("mnist-cnn", model=(Conv(32), Conv(48, stride=2), Conv(64), Pool(), Dense(128))),
}
CIFAR_LAYERS = [
    layer
    for width in (64, 256, 256)
    for conv in [Conv(width, padding="same", activation="none", bias=False)]
    for layer in (conv, Pool(), BatchNorm(activation="silu"), conv, BatchNorm(activation="silu"))
]
LARGE_RECIPES = {
    "resnet18": jd.Recipe(model=build_resnet("resnet18"), usual_shape=(224, 224, 3)),
    "cifar-wide": jd.Recipe(model=(*CIFAR_LAYERS, Pool(4)), usual_shape=(32, 32, 3), batch_size=1536),
}
PREDICTION_COUNTS = {"mnist-cnn": 10_000, "cats-dogs": 1_000}
KERAS_AUGMENTED_STEPS = 100
TORCH_MNIST_SCRIPT = Path(__file__).absolute().parent / "frameworks/torch_mnist_reference.py"


def make_job(options, configuration, function, **arguments):
    module, fixed_arguments, environment = CONFIGURATIONS[configuration]
    python = sys.executable if configuration.startswith(JAXDIGITS) else options.peer_python
    return Job(python, module, function, arguments | fixed_arguments, environment | options.caches)


def make_jobs(options, function, **arguments):
    return {name: make_job(options, name, function, **arguments) for name in (JAXDIGITS, *options.peers)}


def measure_steps(name, options):
    jobs = make_jobs(options, "benchmark_steps", recipe=jd.recipe(name).to_dict())
    results = measure_interleaved(jobs, options.rounds)
    cached_results = measure_interleaved({JAXDIGITS: jobs[JAXDIGITS]}, round_count=0)
    results[JAXDIGITS]["cached_compile_seconds"] = cached_results[JAXDIGITS]["compile_seconds"]
    return results


def measure_gpu_steps(options):
    """Yield each case's name and results, compiling `options.parallel_cases` cases at a time."""
    for names in itertools.batched(options.names, options.parallel_cases):
        print(f"Compiling and timing {', '.join(names)}", file=sys.stderr)
        # The workers already occupy every core, so Inductor needs no process pool.
        options.caches = get_cache_environment(options.temporary_directory, names[0])
        options.caches["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        jobs_by_case = {name: make_jobs(options, "benchmark_steps", recipe=jd.recipe(name).to_dict()) for name in names}
        yield from measure_with_parallel_compilation(jobs_by_case, options.rounds).items()


def measure_cases_sequentially(options):
    """Yield each case's name and results."""
    for name in options.names:
        print(f"Timing {name}", file=sys.stderr)
        options.caches = get_cache_environment(options.temporary_directory, name)
        yield name, options.measure(name, options)


def get_cache_environment(directory, case):
    """All cases share the Inductor cache, so that PyTorch's one-time initialization is not counted for each."""
    return {"JAXDIGITS_CACHE": f"{directory}/{case}", "TORCHINDUCTOR_CACHE_DIR": f"{directory}/inductor"}


def measure_untuned_steps(name, options):
    jobs = make_jobs(options, "benchmark_steps", recipe=(UNTUNED_RECIPES | LARGE_RECIPES)[name].to_dict())
    return measure_interleaved(jobs, options.rounds)


def measure_prediction(name, options):
    jobs = make_jobs(options, "benchmark_prediction", recipe=jd.recipe(name).to_dict(), count=PREDICTION_COUNTS[name])
    return measure_interleaved(jobs, options.rounds)


def measure_time_to_accuracy(name, options):
    data = str(options.data.absolute())
    if name == "warm-training":
        return measure_interleaved(make_jobs(options, "benchmark_time_to_accuracy", data=data), options.seeds)
    command = [sys.executable, "-m", "jaxdigits", "train", "mnist-fast", "--data", data]
    commands = {
        JAXDIGITS: [*command, "--out", str(options.temporary_directory / "run"), "--overwrite"],
        "torch": [options.peer_python, str(TORCH_MNIST_SCRIPT), data],
    }
    command_jobs = {
        name: Job(sys.executable, "command_runner", "benchmark_command", {"command": commands[name]}, options.caches)
        for name in (JAXDIGITS, *options.peers)
    }
    return measure_interleaved(command_jobs, options.rounds)


def measure_augmentation(name, options):
    recipe, step_count = jd.recipe(name).to_dict(), math.ceil(KERAS_AUGMENTED_STEPS / options.rounds)
    jaxdigits_jobs = {
        JAXDIGITS: make_job(options, JAXDIGITS, "benchmark_steps", recipe=recipe, augment=True),
        f"{JAXDIGITS}-unaugmented": make_job(options, JAXDIGITS, "benchmark_steps", recipe=recipe),
    }
    baseline_jobs = {
        baseline: make_job(options, baseline, "benchmark_steps", recipe=recipe, augment=True, step_count=step_count)
        for baseline in options.peers
    }
    return measure_interleaved(jaxdigits_jobs | (baseline_jobs if name == "cats-dogs" else {}), options.rounds)


def measure_custom_module(name, options):
    recipe = jd.recipe(name).to_dict()
    custom_job = make_job(options, JAXDIGITS, "benchmark_steps", recipe=recipe, custom_module=True)
    jobs = make_jobs(options, "benchmark_steps", recipe=recipe) | {JAXDIGITS: custom_job}
    return measure_interleaved(jobs, options.rounds)


# Each suite's function, cases, default baselines and optional baselines.
DEFAULT_BASELINES = ["torch", "torch-bf16", "torch-compile", "keras-tensorflow", "keras-jax", "flax"]
OPTIONAL_BASELINES = ["torch-compile-bf16", "torch-graph", "torch-graph-bf16", "jaxdigits-bf16"]
GPU_BASELINES = ["torch-graph", "jaxdigits-bf16", "torch-graph-bf16"]
NETWORKS = ["mnist-linear", "mnist-mlp", "points-mlp", *CNNS]
SUITES = {
    "steps": (measure_steps, NETWORKS, DEFAULT_BASELINES, OPTIONAL_BASELINES),
    "gpu-steps": (None, NETWORKS, GPU_BASELINES, [*DEFAULT_BASELINES, "torch-compile-bf16"]),
    "gpu-large": (measure_untuned_steps, [*LARGE_RECIPES], GPU_BASELINES, ["torch", "torch-compile"]),
    "untuned": (measure_untuned_steps, [*UNTUNED_RECIPES], ["torch"], DEFAULT_BASELINES[1:] + OPTIONAL_BASELINES),
    "predict": (measure_prediction, [*PREDICTION_COUNTS], ["torch"], ["torch-bf16", "jaxdigits-bf16"]),
    "race": (measure_time_to_accuracy, ["warm-training", "whole-command"], ["torch"], []),
    "augment": (measure_augmentation, ["mnist-cnn-aug", "cats-dogs"], ["keras-tensorflow"], ["keras-jax"]),
    "own-module": (measure_custom_module, ["mnist-cnn", "kannada-cnn"], ["flax"], []),
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suites = parser.add_subparsers(dest="suite", required=True)
    for name, (function, cases, baselines, optional_baselines) in SUITES.items():
        suite = suites.add_parser(name, help=report.TITLES[name].replace("%", "%%"))
        suite.set_defaults(measure=function, measure_cases=measure_cases_sequentially)
        suite.add_argument("names", nargs="*", default=cases, help=f"by default: {' '.join(cases)}")
        suite.add_argument(
            "--peers", nargs="*", default=baselines, choices=baselines + optional_baselines, help="default: %(default)s"
        )
        suite.add_argument(
            "--peer-python", default=sys.executable, type=_make_absolute, help="a Python with the baseline frameworks"
        )
        suite.add_argument("--rounds", type=int, default=3)
        suite.add_argument("--out", type=Path, default=Path("runs/benchmark"))
        if name == "gpu-steps":
            suite.set_defaults(measure_cases=measure_gpu_steps)
            suite.add_argument("--parallel-cases", type=int, default=max(1, os.cpu_count() // 2))
        if function is measure_time_to_accuracy:
            suite.add_argument("--data", type=Path, required=True, help="a directory of MNIST's four gzipped files")
            suite.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    if unknown := set(options.names) - set(cases := SUITES[options.suite][1]):
        parser.error(f"unknown case: {', '.join(sorted(unknown))}. Choose from {', '.join(cases)}.")
    return options


def _make_absolute(path):
    """Workers have another working directory. Resolving symbolic links would bypass a virtual environment."""
    return str(Path(path).absolute())


def main():
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as directory:
        options.temporary_directory = Path(directory)
        for name, results in options.measure_cases(options):
            report.record_case(options.out, options.suite, name, results)
    print(report.write_report(options.out))


if __name__ == "__main__":
    main()
