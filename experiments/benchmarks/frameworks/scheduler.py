"""Interleaving the rounds of benchmarks, each in its own process, so that machine noise affects all equally."""

import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

SETTLE_SECONDS = 0.05  # thread pools spin briefly after their last task
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the workers share one GPU's memory
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "PYTHONDONTWRITEBYTECODE": "",  # otherwise a command's time could include bytecode compilation
}


class Job(NamedTuple):
    """A call of a runner function, which returns a `Benchmark`, or None if the hardware cannot run it."""

    python: str
    module: str
    function: str
    arguments: dict
    environment: dict


def measure_interleaved(jobs, round_count):
    """Return the metadata and the `rounds` of each job, by name."""
    with ExitStack() as stack:
        workers = _start_workers(stack, jobs)
        metadata = {name: _call_worker(workers[name], [job.function, job.arguments]) for name, job in jobs.items()}
        return _run_rounds(workers, metadata, round_count)


def measure_with_parallel_compilation(jobs_by_case, round_count):
    """Return each case's results, as `measure_interleaved` does. All jobs compile concurrently before the timing.

    The results omit `compile_seconds`, which would include contention between the jobs.
    """
    jobs = {(case, name): job for case, case_jobs in jobs_by_case.items() for name, job in case_jobs.items()}
    with ExitStack() as stack:
        workers = _start_workers(stack, jobs)
        for key, job in jobs.items():
            _send_request(workers[key], [job.function, job.arguments])
        metadata = {key: _receive_reply(worker) for key, worker in workers.items()}
        for job_metadata in filter(None, metadata.values()):
            job_metadata.pop("compile_seconds", None)
        return {
            case: _run_rounds(
                {name: workers[case, name] for name in names},
                {name: metadata[case, name] for name in names},
                round_count,
            )
            for case, names in jobs_by_case.items()
        }


def _start_workers(stack, jobs):
    workers = {name: stack.enter_context(_start_worker(job)) for name, job in jobs.items()}
    for worker in workers.values():
        _receive_reply(worker)  # Imports run concurrently, and finish before any measurement starts.
    return workers


def _run_rounds(workers, metadata, round_count):
    results = {name: job_metadata | {"rounds": []} for name, job_metadata in metadata.items() if job_metadata}
    parameter_counts = {name: result["parameters"] for name, result in results.items() if "parameters" in result}
    if len(set(parameter_counts.values())) > 1:
        raise SystemExit(f"The networks must have equal parameter counts, got {parameter_counts}.")
    for _ in range(round_count):
        for name, result in results.items():
            result["rounds"].append(_call_worker(workers[name], "round"))
    return results


@contextmanager
def _start_worker(job):
    with subprocess.Popen(
        [job.python, "-m", "frameworks.worker", job.module],
        cwd=Path(__file__).parents[1],
        env=os.environ | ENVIRONMENT | job.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:
        try:
            yield worker
        finally:
            worker.terminate()


def _call_worker(worker, request):
    time.sleep(SETTLE_SECONDS)
    _send_request(worker, request)
    return _receive_reply(worker)


def _send_request(worker, request):
    print(json.dumps(request), file=worker.stdin, flush=True)


def _receive_reply(worker):
    if line := worker.stdout.readline():
        return json.loads(line)
    raise SystemExit(f"`{' '.join(worker.args)}` exited: see its error above. Change --peers or --peer-python.")
