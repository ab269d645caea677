"""Times every public function and command on an input of typical size, and on one ten times larger. Linux only.

python experiments/benchmarks/api_scaling.py                    # all cases
python experiments/benchmarks/api_scaling.py predict "fit: r"   # the cases whose names contain any of these
python experiments/benchmarks/api_scaling.py --pretrained       # also the cases that download a ResNet's weights

Each measurement has its own process, and excludes imports and writing the inputs. Only the compilation cache is warm.
Memory is the peak increase during the call, sampled every 5 ms, without mapped files.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import psutil
from synthetic_inputs import (
    ONE_EPOCH,
    make_dataframe,
    make_deep_recipe,
    make_learning_rate_grid,
    make_predictions,
    write_deep_run,
    write_digit_run,
    write_gzipped_csv,
    write_handwriting,
    write_idx,
    write_images,
    write_long_run,
    write_many_class_run,
    write_npy_files,
    write_npz,
    write_parquet,
    write_pixel_csv,
    write_sample_submission,
    write_study,
    write_sweep,
    write_table_csv,
    write_zipped_images,
)

import jaxdigits as jd
from jaxdigits.cli import app

SCALE_FACTOR = 10
PRELOADED_MODULES = [
    "__main__",
    "jaxdigits.data.tabular",
    "jaxdigits.reporting.html",
    "jaxdigits.studies.api",
    "jaxdigits.exporting.api",
    "jaxdigits.reporting.figures",
    "matplotlib.backends.backend_agg",
    "orbax.checkpoint",
    "scipy.optimize",
]


def bind_command(*arguments):
    return partial(app, list(map(str, arguments)), standalone_mode=False)


def bind_load(source):
    return partial(jd.load_data, source)


def bind_fit(recipe, data, **settings):
    return partial(jd.fit, recipe, data, **ONE_EPOCH | settings)


def bind_custom_step(row_count):
    data = jd.load_data(write_idx(row_count))
    batch = jd.Batch(data.splits["all"].x[:64], data.splits["all"].y[:64])

    def run_step():
        learner = jd.Learner(jd.recipe("mnist-linear"), data)
        jax.block_until_ready(jax.jit(learner.step)(learner.init(jax.random.key(0)), batch))

    return run_step


def find_files(directory, pattern):
    return sorted(directory.rglob(pattern))


def make_empty_directory():
    return tempfile.mkdtemp(dir=".")


# For each case, the typical size, and a function of the size that returns the call to time.
CASES = {
    "load_data: rows of a pixel CSV": (42_000, lambda n: bind_load(write_pixel_csv(n))),
    "load_data: rows of a pixel CSV with ids": (28_000, lambda n: bind_load(write_pixel_csv(n, "id"))),
    "load_data: rows of a gzipped CSV": (10_000, lambda n: bind_load(write_gzipped_csv(n))),
    "load_data: rows of a table": (100_000, lambda n: bind_load(write_table_csv(n, 20))),
    "load_data: columns of a table": (1000, lambda n: bind_load(write_table_csv(200, n))),
    "load_data: rows of Parquet": (100_000, lambda n: bind_load(write_parquet(n, 20))),
    "load_data: columns of a DataFrame": (1000, lambda n: bind_load(make_dataframe(200, n))),
    "load_data: rows of an .npz": (60_000, lambda n: bind_load(write_npz(n))),
    "load_data: image files": (3000, lambda n: bind_load(write_images(n))),
    "load_data: class directories": (200, lambda n: bind_load(write_images(3000, n))),
    "load_data: zipped images": (3000, lambda n: bind_load(write_zipped_images(n))),
    "load_data: listed images": (3000, lambda n: bind_load(find_files(write_images(n), "*.jpg"))),
    "load_data: listed arrays": (100, lambda n: bind_load(find_files(write_npy_files(n), "*.npy"))),
    "inspect_data: rows": (60_000, lambda n: partial(jd.inspect_data, jd.load_data(write_idx(n)))),
    "Learner: rows": (60_000, bind_custom_step),
    "fit: rows": (60_000, lambda n: bind_fit("mnist-linear", write_idx(n))),
    "fit: image files": (3000, lambda n: bind_fit("mnist-linear", write_images(n), image_size=(28, 28))),
    "fit: columns": (1000, lambda n: bind_fit("points-mlp", write_table_csv(200, n))),
    "fit: classes": (1000, lambda n: bind_fit("points-mlp", write_table_csv(20_000, 2, n), batch_size=500)),
    "fit: epochs": (
        1000,
        lambda n: bind_fit("points-mlp", write_table_csv(200, 2), epochs=n, out=make_empty_directory()),
    ),
    "fit: layers": (10, lambda n: bind_fit(make_deep_recipe(n), write_table_csv(200, 2))),
    "refit: rows": (60_000, lambda n: partial(jd.refit, jd.load(write_digit_run()), write_idx(n), **ONE_EPOCH)),
    "load: epochs": (1000, lambda n: partial(jd.load, write_long_run(n))),
    "load: layers": (10, lambda n: partial(jd.load, write_deep_run(n))),
    "load: members": (5, lambda n: partial(jd.load, write_study(n))),
    "evaluate: rows": (60_000, lambda n: partial(jd.evaluate, jd.load(write_digit_run()), write_idx(n))),
    "predict: rows, with tta": (6000, lambda n: partial(jd.predict, jd.load(write_digit_run()), write_idx(n), tta=2)),
    "predict: classes": (
        1000,
        lambda n: partial(jd.predict, jd.load(write_many_class_run(n)), write_table_csv(2000, 2)),
    ),
    "predict: members": (5, lambda n: partial(jd.predict, jd.load(write_study(n)), write_table_csv(20_000, 2))),
    "predict: handwritten files": (
        100,
        lambda n: partial(jd.predict, jd.load(write_digit_run()), write_handwriting(n), handwriting=True),
    ),
    "predict: handwritten megapixels": (
        2,
        lambda n: partial(jd.predict, jd.load(write_digit_run()), write_handwriting(10, n), handwriting=True),
    ),
    "find_rate: rows": (60_000, lambda n: partial(jd.find_rate, "mnist-linear", write_idx(n))),
    "export: layers": (10, lambda n: partial(jd.export, jd.load(write_deep_run(n)), make_empty_directory())),
    "jaxdigits export: members": (5, lambda n: bind_command("export", write_study(n), "--out", make_empty_directory())),
    "layer_outputs: layers": (
        10,
        lambda n: partial(jd.layer_outputs, jd.load(write_deep_run(n)), write_table_csv(200, 2)),
    ),
    "to_csv: rows": (28_000, lambda n: partial(make_predictions(n).to_csv, "out.csv", probabilities=True)),
    "to_submission: rows": (
        28_000,
        lambda n: partial(make_predictions(n).to_submission, "out.csv", like=write_sample_submission(n)),
    ),
    "repeat: seeds": (5, lambda n: partial(jd.repeat, "points-mlp", write_table_csv(2000, 2), n, **ONE_EPOCH)),
    "cross_validate: folds": (
        5,
        lambda n: partial(jd.cross_validate, "points-mlp", write_table_csv(2000, 2), n, **ONE_EPOCH),
    ),
    "sweep: configurations": (
        10,
        lambda n: partial(jd.sweep, "points-mlp", write_table_csv(2000, 2), make_learning_rate_grid(n), **ONE_EPOCH),
    ),
    "figures: epochs": (1000, lambda n: partial(jd.figures, jd.load(write_long_run(n)))),
    "report: classes": (1000, lambda n: partial(jd.report, jd.load(write_many_class_run(n)))),
    "report: configurations": (10, lambda n: partial(jd.report, jd.load(write_sweep(n)))),
    "summary: layers": (10, lambda n: partial(jd.summary, make_deep_recipe(n))),
    "recipe: layers": (10, lambda n: partial(make_deep_recipe, n)),
    "jaxdigits train: rows": (
        60_000,
        lambda n: bind_command("train", "mnist-linear", "--data", write_idx(n), "--epochs", 1),
    ),
    "jaxdigits evaluate: classes": (
        1000,
        lambda n: bind_command("evaluate", write_many_class_run(n), "--data", write_table_csv(2000, 2, n)),
    ),
    "jaxdigits predict: image files": (3000, lambda n: bind_command("predict", write_digit_run(), write_images(n))),
    "jaxdigits inspect: image files": (3000, lambda n: bind_command("inspect", write_images(n))),
    "jaxdigits study: seeds": (
        5,
        lambda n: bind_command("study", "points-mlp", "--data", write_table_csv(2000, 2), "--epochs", 1, "--seeds", n),
    ),
    "jaxdigits compare: members": (5, lambda n: bind_command("compare", write_study(n), write_study(5))),
    "jaxdigits report: rows": (60_000, lambda n: bind_command("report", write_digit_run(n))),
    "jaxdigits summary: rows": (60_000, lambda n: bind_command("summary", "mnist-cnn", "--data", write_idx(n))),
    "jaxdigits bench: batch": (
        64,
        lambda n: bind_command("bench", "mnist-linear", "--seconds", 0.1, "--batch-size", n),
    ),
    "jaxdigits recipes": (None, lambda _: bind_command("recipes")),
    "jaxdigits devices": (None, lambda _: bind_command("devices")),
    "setup": (None, lambda _: jd.setup),
}
PRETRAINED_CASES = {
    "pretrained": (None, lambda _: jd.pretrained),
    "fit: photos, by transfer": (50, lambda n: partial(jd.fit, "photos-transfer", write_images(n), progress=False)),
}
ALL_CASES = CASES | PRETRAINED_CASES


def measure_call(call):
    """Return the seconds that `call` takes, and its peak increase in memory, in megabytes."""
    process, finished = psutil.Process(), threading.Event()

    def get_private_megabytes():
        memory = process.memory_info()
        return (memory.rss - memory.shared) / 1e6

    def sample_memory():
        while not finished.wait(0.005):
            samples.append(get_private_megabytes())

    samples, start_time = [get_private_megabytes()], time.perf_counter()
    threading.Thread(target=sample_memory, daemon=True).start()
    result = call()  # the reference keeps it in the last sample
    seconds = time.perf_counter() - start_time
    samples.append(get_private_megabytes())
    finished.set()
    del result
    return seconds, max(samples) - samples[0]


def run_case(name, size, directory, *, prepare_only):
    os.chdir(directory)
    os.environ["JAXDIGITS_CACHE"] = str(Path(make_empty_directory()).absolute())
    jax.config.update("jax_compilation_cache_dir", str(Path("compiled").absolute()))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    with (
        Path(os.devnull).open("w") as null_stream,
        contextlib.redirect_stdout(null_stream),
        contextlib.redirect_stderr(null_stream),
    ):
        call = ALL_CASES[name][1](size)
        return None if prepare_only else measure_call(call)


def run_case_in_subprocess(*arguments, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(run_case, *arguments, **options).result()


def measure_row(name, directory):
    base_size, results = ALL_CASES[name][0], []
    for size in (base_size, SCALE_FACTOR * base_size) if base_size else (None,):
        run_case_in_subprocess(name, size, directory, prepare_only=True)
        results.append(run_case_in_subprocess(name, size, directory, prepare_only=False))
    cells = "".join(f"{seconds:8.2f} s{memory:7,.0f} MB" for seconds, memory in results)
    if not base_size:
        return f"{name:42}{'':8}{cells}"
    time_growth, memory_growth = (
        large / max(small, minimum) for small, large, minimum in zip(*results, (0.01, 1), strict=True)
    )
    return f"{name:42}{base_size:8,}{cells}{time_growth:7.1f}x{memory_growth:7.1f}x"


def find_uncovered_names():
    """A command's case also covers the function of the same name."""
    covered = {name.partition(":")[0] for name in ALL_CASES}
    commands = [
        f"jaxdigits {each.name or each.callback.__name__.replace('_', '-')}" for each in app.registered_commands
    ]
    functions = [name for name in jd.__all__ if name.islower() and name != "plots"]
    return [name for name in (*commands, *functions) if covered.isdisjoint({name, f"jaxdigits {name}"})]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the synthetic inputs for reuse")
    parser.add_argument("--pretrained", action="store_true")
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    print(f"{'case':42}{'size':>8}{'at that size':>20}{f'at {SCALE_FACTOR} times':>20}{'time':>8}{'memory':>8}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        (directory := (args.keep or Path(temporary_directory)).absolute()).mkdir(exist_ok=True)
        for name in ALL_CASES if args.pretrained else CASES:
            if any(pattern in name for pattern in args.names):
                print(measure_row(name, directory), flush=True)
    if missing := find_uncovered_names():
        sys.exit(f"No case covers: {', '.join(missing)}")


if __name__ == "__main__":
    main()
