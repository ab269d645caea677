"""A whole command, from start to exit. An untimed first run populates its caches."""

import subprocess

from frameworks.timing import make_call_benchmark


def benchmark_command(command):
    return make_call_benchmark(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
