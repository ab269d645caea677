"""Times a training step of stock Linen modules on a CPU, beside PyTorch and a plain jitted loop. Linux only.

python experiments/benchmarks/custom_modules.py [ARCHITECTURE ...] [--peers torch flax native] [--rounds N]

Each framework has its own process, and their short rounds are interleaved. "native" is the loop of `fit` with the
module as written. A speedup is the median over rounds of a peer's time divided by jaxdigits', followed by its range.
"""

import argparse
import os
import statistics
import sys

from frameworks.architectures import ARCHITECTURES
from frameworks.scheduler import Job, measure_interleaved

RUNNERS = {
    "jaxdigits": ("linen_module_runner", "time_fit", {}),
    "torch": ("torch_module_runner", "time_eager_loop", {}),
    "flax": ("linen_module_runner", "time_jitted_loop", {}),
    "native": ("linen_module_runner", "time_fit", {"lowering": "native"}),
}


def measure_architecture(architecture, peers, round_count):
    """Return one line with each framework's median step time, and the speedup over each of `peers`."""
    jobs = {}
    for name in "jaxdigits", *peers:
        module, function, arguments = RUNNERS[name]
        jobs[name] = Job(sys.executable, module, function, {"architecture": architecture, **arguments}, {})
    results = measure_interleaved(jobs, round_count)
    times = {name: [each["ms"] for each in result["rounds"]] for name, result in results.items()}
    cells = [f"{architecture}: {statistics.median(times['jaxdigits']):.0f} ms ({results['jaxdigits']['method']})"]
    for name in peers:
        speedups = [peer / ours for peer, ours in zip(times[name], times["jaxdigits"], strict=True)]
        summary = f"{statistics.median(speedups):.2f}x ({min(speedups):.2f} to {max(speedups):.2f})"
        cells.append(f"{name} {statistics.median(times[name]):.0f} ms, {summary}")
    return " | ".join([*cells, f"load {os.getloadavg()[0]:.1f}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*", choices=list(ARCHITECTURES))
    parser.add_argument("--peers", nargs="*", choices=list(RUNNERS)[1:], default=["torch", "flax"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    for architecture in arguments.architectures or ARCHITECTURES:
        print(measure_architecture(architecture, arguments.peers, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
