"""Training time and memory for MNIST, and for 10 and 20 copies of it streamed from a memory map.

python experiments/benchmarks/streaming.py [MNIST]    # a path; by default, it is downloaded
"""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import jaxdigits as jd

CASES = ((1, False), (1, True), (10, True), (20, True))  # copies of MNIST, and whether to stream them


def record_peak_memory(peaks):
    """Mapped pages count as resident, but they belong to the page cache, which the kernel can reclaim."""
    while True:
        memory = psutil.Process().memory_info()
        peaks["private"] = max(peaks["private"], memory.rss - memory.shared)
        peaks["with mapped pages"] = max(peaks["with mapped pages"], memory.rss)
        time.sleep(0.01)


def measure_training(directory, is_streamed):
    os.environ["JAXDIGITS_RESIDENT_MB"] = "0" if is_streamed else "1000"
    peaks = {"private": 0, "with mapped pages": 0}
    threading.Thread(target=record_peak_memory, args=(peaks,), daemon=True).start()
    data = jd.Dataset(np.load(directory / "x.npy", "r"), np.load(directory / "y.npy"))
    run = jd.fit("mnist-linear", data, progress=False)
    seconds = run.seconds["total"] - run.seconds["compile"]  # a fixed cost would understate the ratio
    memory = ", ".join(f"{peak / 1e6:,.0f} MB {name}" for name, peak in peaks.items())
    return f"{seconds:5.2f} s, {run.examples_per_second:,.0f} examples/s, {memory}, weights {run.weights_sha256[:8]}"


if __name__ == "__main__":
    mnist = jd.load_data(sys.argv[1] if sys.argv[1:] else "mnist").splits["train"]
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, executor:
        directory = Path(name)
        for copy_count, is_streamed in CASES:
            np.save(directory / "x.npy", np.concatenate([mnist.x] * copy_count))
            np.save(directory / "y.npy", np.tile(mnist.y, copy_count))
            os.sync()
            result = executor.submit(measure_training, directory, is_streamed).result()
            print(f"{copy_count:2} x MNIST, {'streamed' if is_streamed else 'resident'}: {result}")
