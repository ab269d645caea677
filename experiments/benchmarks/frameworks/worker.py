"""The process of one benchmark: `python -m frameworks.worker MODULE`. It replies to each line of stdin with JSON.

Between requests it blocks on stdin, so it uses no CPU while another benchmark is timed.
"""

import json
import os
import platform
import re
import sys
from importlib import import_module
from pathlib import Path

LIBRARIES = ("jaxdigits", "jax", "flax", "optax", "torch", "keras", "tensorflow", "numpy")


def get_peak_megabytes():
    """Return the peak resident host memory. `getrusage` would include the parent's peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main():
    reply_stream = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # keeps the output of libraries out of the replies

    def send_reply(value):
        print(json.dumps(value), file=reply_stream)

    module = import_module(f"frameworks.{sys.argv[1]}")
    send_reply("imported")
    function, arguments = json.loads(input())
    benchmark = getattr(module, function)(**arguments)
    versions = {name: sys.modules[name].__version__ for name in LIBRARIES if name in sys.modules}
    send_reply(benchmark and benchmark.metadata | {"versions": versions | {"python": platform.python_version()}})
    for _ in sys.stdin:
        send_reply(benchmark.run_round() | {"peak_megabytes": get_peak_megabytes()})


if __name__ == "__main__":
    main()
