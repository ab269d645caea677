"""Running trials concurrently, with one thread for each device. The main thread handles signals and progress."""

import signal
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from itertools import batched
from typing import Any, Self

from jaxdigits.core.builders import compute_step_counts
from jaxdigits.core.compilation import compute_program_key
from jaxdigits.core.learner import Learner
from jaxdigits.core.memory import translate_oom_errors
from jaxdigits.distributed.sharding import make_mesh
from jaxdigits.runs.run import Run
from jaxdigits.studies.trial import Trial, format_score, get_metric_name
from jaxdigits.training.epoch_loop import DivergenceError
from jaxdigits.training.job import Job, run_job
from jaxdigits.training.model_stack import ModelStack
from jaxdigits.training.transfer import precompute_features
from jaxdigits.utils.progress import ProgressBar, ProgressListener
from jaxdigits.utils.signals import Interrupt, defer_interrupts

Outcome = Run | DivergenceError

_POLL_INTERVAL_SECONDS = 0.05


def run_trials(
    trials: Sequence[Trial], jobs: Sequence[Job], devices: Sequence[Any], stack_size: int, progress: bool
) -> list[Outcome]:
    """Run the job of each trial, up to `stack_size` of them in one program on each device.

    Divergence ends only that job. A signal or another error saves and stops them all.
    """
    for job in {id(job.prepared): job for job in jobs if not (job.directory and job.directory.contains_run)}.values():
        with translate_oom_errors(job.recipe.batch_size):
            precompute_features(_build_learner(job, devices[0]), make_mesh(devices), job.prepared, progress=progress)
    idle_devices, pool = deque(devices), ThreadPoolExecutor(len(devices), "jaxdigits-device")
    stop = Interrupt()  # has no handlers, because those must run once and in the main thread
    bar = _StudyProgress(trials, jobs, devices, enabled=progress)
    futures: dict[Future[Outcome], int] = {Future(): index for index in range(len(jobs))}

    def run_trial(future: Future[Outcome], device: Any, stack: ModelStack | None) -> None:
        job, counter = jobs[futures[future]]._replace(stack=stack), bar.counters[futures[future]]
        try:
            if stop.signal:
                stop.deliver()
            future.set_result(run_job(job, [device], 1, nullcontext(stop), counter.start))
        except DivergenceError as error:
            future.set_result(DivergenceError(*error.args))  # its traceback would keep the arrays on the device
        except BaseException as error:
            stop.signal = stop.signal or signal.SIGINT
            future.set_exception(error)
        finally:
            if stack:
                stack.leave()

    def run_group(group: Sequence[Future[Outcome]]) -> None:
        device, stack = idle_devices.popleft(), ModelStack(len(group)) if len(group) > 1 else None
        with ThreadPoolExecutor(len(group), "jaxdigits-trial") as threads:
            threads.map(partial(run_trial, device=device, stack=stack), group)
        idle_devices.append(device)

    compatible = defaultdict(list)
    for future, job in zip(futures, jobs, strict=True):
        compatible[_compute_stack_key(job, devices[0]) if stack_size > 1 else None].append(future)
    with defer_interrupts() as interrupt, bar:
        try:
            pool.map(run_group, [group for each in compatible.values() for group in batched(each, stack_size)])
            pending = set(futures)
            while pending:
                done, pending = wait(pending, _POLL_INTERVAL_SECONDS)
                stop.signal = stop.signal or interrupt.signal
                bar.refresh({futures[future]: future.result() for future in done if not future.exception()})
        finally:
            stop.signal = signal.SIGINT  # stops the workers if a second signal ends the wait
            pool.shutdown(wait=False)
    for future in futures:
        if isinstance(error := future.exception(), Exception):  # the cause, not the KeyboardInterrupt of the others
            raise error
    return [future.result() for future in futures]


def _build_learner(job: Job, device: Any) -> Learner:
    return Learner(job.recipe, job.prepared.spec, scaling=job.prepared.scaling, platform=device.platform)


def _compute_stack_key(job: Job, device: Any) -> Hashable:
    """Return a key that is equal for jobs with the same program and the same array of training inputs."""
    train = job.prepared.train
    indices = train.indices.tobytes() if job.recipe.has_fixed_features else None  # features exist for these alone
    data = job.data_record["splits"]["train"]["fingerprint"], indices
    return compute_program_key(_build_learner(job, device)), data


class _StepCounter(ProgressListener):
    """Records the step at which one trial started, and its current step."""

    first_step = step = 0

    def start(self, run: Run, mesh: object) -> Self:
        self.first_step = self.step = run.steps
        return self

    def update(self, step: int, metrics: object, steps_per_second: float, batch_size: int) -> None:
        self.step = step


class _StudyProgress(ProgressBar):
    """One bar for the whole study, and a line for each trial that ends."""

    def __init__(self, trials: Sequence[Trial], jobs: Sequence[Job], devices: Sequence[Any], *, enabled: bool) -> None:
        self._trials, self._batch_size, self._start_time = trials, jobs[0].recipe.batch_size, time.perf_counter()
        self.counters = [_StepCounter() for _ in jobs]
        step_counts = [compute_step_counts(job.recipe, job.prepared.spec.example_count).total for job in jobs]
        self._pending_totals = dict(enumerate(step_counts))
        title = f"Training {len(jobs):,} members of {jobs[0].recipe.name} on {len(devices)} x {devices[0].device_kind}"
        super().__init__(title, sum(step_counts), enabled=enabled)

    def refresh(self, new_outcomes: dict[int, Outcome]) -> None:
        """Print a line for each of `new_outcomes`, which are keyed by trial index, and update the bar."""
        for index, outcome in sorted(new_outcomes.items()):
            del self._pending_totals[index]
            trial, count = self._trials[index], f"{len(self._trials) - len(self._pending_totals)}/{len(self._trials)}"
            self.print_line("  ".join(filter(None, (count, trial.name, trial.label, _format_outcome(trial, outcome)))))
        if step_count := sum(counter.step - counter.first_step for counter in self.counters):
            remaining = sum(total - self.counters[index].step for index, total in self._pending_totals.items())
            steps_per_second = step_count / (time.perf_counter() - self._start_time)
            self.update(self._step_count - remaining, {}, steps_per_second, self._batch_size)


def _format_outcome(trial: Trial, outcome: Outcome) -> str:
    if isinstance(outcome, DivergenceError):
        return str(outcome)
    if outcome.validation is None or trial.fold is not None:  # a fold is evaluated later
        return "done"
    metric = get_metric_name(outcome)
    return f"validation {metric} {format_score(metric, getattr(outcome.validation, metric))}"
