"""The benchmark that a runner returns to its worker process, and the timing functions that the runners share."""

import time
from collections.abc import Callable
from typing import NamedTuple

ROUND_SECONDS = 0.8


class Benchmark(NamedTuple):
    """A warmed-up workload. `run_round` times one round, and returns its `ms` and any other measurements."""

    run_round: Callable[[], dict]
    metadata: dict


def time_call(function, *arguments):
    """Return the seconds that the call takes."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def make_call_benchmark(function, **metadata):
    """Return a benchmark whose round is one call of `function`."""
    function()
    return Benchmark(lambda: {"ms": 1e3 * time_call(function)}, metadata)


def make_step_benchmark(train, *, steps_per_call=1, step_count=None, **metadata):
    """Return a benchmark whose round is `step_count` steps, or by default about `ROUND_SECONDS` of them.

    `train(count)` runs `count` steps, a multiple of `steps_per_call`, waits for them, and returns the elapsed seconds.
    """
    cold_seconds, warm_seconds = time_call(train, steps_per_call), train(steps_per_call)
    count = steps_per_call
    while (seconds := train(count)) < ROUND_SECONDS / 5:
        count *= 4
    count = steps_per_call * max(1, round((step_count or count * ROUND_SECONDS / seconds) / steps_per_call))
    metadata["compile_seconds"] = max(0, cold_seconds - warm_seconds)
    return Benchmark(lambda: {"ms": 1e3 * train(count) / count}, metadata)


def select_fastest(benchmarks):
    """Return the fastest of several implementations of one workload, by the better of two rounds."""
    if len(benchmarks) == 1:
        return benchmarks[0]
    return min(benchmarks, key=lambda benchmark: min(benchmark.run_round()["ms"] for _ in range(2)))
