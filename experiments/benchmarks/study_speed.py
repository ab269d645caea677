"""Times several seeds of mnist-fast as separate commands, as a study, and as a vectorized study.

python experiments/benchmarks/study_speed.py [DATA] [--seeds N] [--vectorize N]

Each is timed as a whole process that saves its runs, after a first run has populated the compilation cache.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time


def time_command(name, data, *options):
    """Return the command's wall time and its JSON output."""
    with tempfile.TemporaryDirectory() as out:
        arguments = name, "mnist-fast", "--data", data, *map(str, options), "--out", out, "--json"
        start_time = time.perf_counter()
        result = subprocess.run([sys.executable, "-m", "jaxdigits", *arguments], check=True, stdout=subprocess.PIPE)
        return time.perf_counter() - start_time, json.loads(result.stdout)


def print_total(name, results):
    wall_seconds = sum(seconds for seconds, _ in results)
    phases = {
        phase: round(sum(summary["seconds"][phase] for _, summary in results), 1) for phase in results[0][1]["seconds"]
    }
    print(f"{name}: {wall_seconds:.1f} s, of which {phases}", flush=True)
    return wall_seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", default="mnist")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--vectorize", type=int, default=5, help="members in each program")
    options = parser.parse_args()
    _, *commands = (time_command("train", options.data, "--seed", seed) for seed in range(options.seeds + 1))
    command_seconds = print_total(f"{options.seeds} commands", commands)
    for name, flags in {"study": [], "vectorized study": ["--vectorize", options.vectorize]}.items():
        _, result = (time_command("study", options.data, "--seeds", options.seeds, *flags) for _ in range(2))
        print(f"  {print_total(name, [result]) / command_seconds:.2f} of the commands' time")
