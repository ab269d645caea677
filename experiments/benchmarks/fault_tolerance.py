"""Injects faults into real training processes. An incorrect outcome fails an assertion.

python -m experiments.benchmarks.fault_tolerance [SCENARIO ...] [--small-disk DIRECTORY]

The scenarios are kills, corruption, full-disk, read-only, concurrent-writers, exit-time and overhead.
"""

import argparse
import signal
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import jaxdigits as jd
from jaxdigits.checkpoint.saver import CheckpointSaver
from jaxdigits.training.epoch_loop import EpochLoop
from tests.support import fault_injection


def measure_exit_times(directory):
    return {
        f"{number.name} while {phase}": f"{fault_injection.measure_exit_seconds(directory, number, phase):.2f} s"
        for phase in ("loading", "compiling", "training")
        for number in (signal.SIGINT, signal.SIGTERM)
    }


def measure_checkpoint_overhead(directory):
    """The result is an upper bound: it counts the whole duration of each save, although training overlaps with it."""
    copy_times, write_times = [], []

    def record_duration(function, durations):
        def call_and_time(*arguments, **options):
            start_time = time.perf_counter()
            result = function(*arguments, **options)
            durations.append(time.perf_counter() - start_time)
            return result

        return call_and_time

    with (
        mock.patch.object(EpochLoop, "build_checkpoint", record_duration(EpochLoop.build_checkpoint, copy_times)),
        mock.patch.object(CheckpointSaver, "_write", record_duration(CheckpointSaver._write, write_times)),
    ):
        run = jd.fit("mnist-cnn", "mnist-sample", epochs=16, out=directory / "run", progress=False)
    seconds, train_seconds = sum(copy_times + write_times), run.seconds["train"]
    return f"{len(write_times)} saves took {seconds:.2f} s of {train_seconds:.1f} s: {seconds / train_seconds:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", help="default: all")
    parser.add_argument("--small-disk", type=Path, help="an empty directory on a file system of a few MB, to fill")
    options = parser.parse_args()
    scenarios = {
        "kills": fault_injection.check_kills,
        "corruption": fault_injection.check_corruption,
        "full-disk": partial(fault_injection.check_full_disk, small_disk=options.small_disk),
        "read-only": lambda directory: fault_injection.check_read_only(),
        "concurrent-writers": fault_injection.check_concurrent_writers,
        "exit-time": measure_exit_times,
        "overhead": measure_checkpoint_overhead,
    }
    for name in options.scenarios or scenarios:
        with tempfile.TemporaryDirectory() as directory:
            print(f"{name}: {scenarios[name](Path(directory))}", flush=True)


if __name__ == "__main__":
    main()
