"""The loop over epochs: validation, callbacks, progress, checkpoints and interrupts."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from jaxdigits import prng
from jaxdigits.checkpoint.saver import CheckpointSaver
from jaxdigits.checkpoint.serialization import Checkpoint
from jaxdigits.core.compiled_steps import EvalOutputs
from jaxdigits.core.data_spec import Examples
from jaxdigits.core.learner import Learner
from jaxdigits.core.probes import compile_probes
from jaxdigits.core.train_state import Metrics, Weights
from jaxdigits.distributed.multihost import all_reduce_max
from jaxdigits.distributed.sharding import copy_to_host
from jaxdigits.errors import UserError, log
from jaxdigits.inference.api import average_outputs, build_evaluation
from jaxdigits.inference.batch_evaluator import BatchEvaluator, concatenate_outputs
from jaxdigits.inference.tta import generate_tta_examples
from jaxdigits.runs.monitor import compute_split_metrics, resolve_monitor
from jaxdigits.runs.run import Run
from jaxdigits.runs.saving import encode_run
from jaxdigits.training.callbacks import Callback
from jaxdigits.training.step_runner import LaunchedSteps, StepRunner
from jaxdigits.utils.progress import ProgressListener
from jaxdigits.utils.signals import Interrupt


class DivergenceError(UserError):
    """The loss or the weights became NaN or infinite."""


class EpochLoop:
    """Trains with `runner`, and keeps the attribute `run` up to date."""

    def __init__(
        self,
        run: Run,
        learner: Learner,
        runner: StepRunner,
        saver: CheckpointSaver | None,
        interrupt: Interrupt,
        callbacks: Sequence[Callback],
    ) -> None:
        self.run, self._learner, self._recipe, self._runner = run, learner, learner.recipe, runner
        self._saver, self._saved_step, self._interrupt, self._callbacks = saver, runner.step, interrupt, callbacks
        validation = runner.validator and runner.validator.examples
        self._targets = validation.y[validation.indices] if validation else np.zeros(0)  # of the validation examples
        self._monitor = resolve_monitor(learner.recipe, learner.classes, self._targets) if validation else None
        self._compute_probes = compile_probes(learner, run.weights)
        self._validation_outputs: EvalOutputs | None = None  # of `run.weights`, if this process computed them
        self._kept_weights: Weights | None = None  # on the device, if they are newer than `run.weights`
        self._pending: deque[Callable[[], None]] = deque()  # each waits for enqueued work, and records its result
        self._start_time = time.perf_counter() - (run.epoch_log.rows[-1]["seconds"] if run.epoch_log.rows else 0)

    @property
    def is_complete(self) -> bool:
        return self.run.epoch_log.is_complete(self._recipe, self._learner.step_counts.total)

    def train(self, progress: ProgressListener) -> None:
        """Alternate ranges of steps and validations. On an accelerator, each is enqueued before the last is read."""
        runner, (_, steps_per_epoch, step_count) = self._runner, self._learner.step_counts
        epoch_start = self.run.epoch_log.step
        while not self.is_complete:
            epoch_end = min((epoch_start // steps_per_epoch + 1) * steps_per_epoch, step_count)
            if runner.step < epoch_end:
                if runner.step == epoch_start:
                    runner.reset_totals()
                launched, is_deferred = runner.launch_steps(epoch_end), runner.is_asynchronous
                self._pending.append(partial(self._end_steps, launched, runner.step, progress))
            else:
                epoch_start, is_deferred = epoch_end, self._can_defer_epoch_end and epoch_end < step_count
                self._launch_validation(is_deferred, progress)
            self._drain_pending(keep_count=int(is_deferred))
            self._poll_interrupt_and_saver()
        self._copy_kept_weights()

    def evaluate(self, validation: Examples | None, test: Examples | None) -> None:
        """Add the final evaluations and probes to `run`."""
        runner, weights = self._runner, self._runner.prepare_eval_weights(self.run.weights)
        evaluations: dict[str, Any] = {}
        if validation and runner.validator:
            outputs = self._validation_outputs or self._run_evaluator(runner.validator, weights)
            evaluations["validation"] = build_evaluation(self.run, "validation", validation, outputs)
        if test:
            evaluators = map(runner.build_evaluator, generate_tta_examples(test, self._recipe))
            copies = (self._run_evaluator(evaluator, weights) for evaluator in evaluators)
            outputs = average_outputs(copies, self.run, test.y[test.indices])
            evaluations["test"] = build_evaluation(self.run, "test", test, outputs)
        self.run = replace(self.run, probes=self._compute_probes(self.run.weights), **evaluations)

    def build_checkpoint(self, *, finished: bool) -> Checkpoint:
        self._copy_kept_weights()
        weights = self.run.weights if self._recipe.keep_best and self.run.best_epoch else self._runner.get_weights()
        run = replace(self.run, weights=weights, steps=self._runner.step, probes=self._compute_probes(weights))
        return encode_run(run, copy_to_host(prng.unwrap_keys(self._runner.carry)), finished=finished)

    @property
    def _can_defer_epoch_end(self) -> bool:
        """Whether the next epoch is independent of this one's metrics, and its validation can be enqueued whole."""
        is_decisive = self._callbacks or self._recipe.patience or self._recipe.schedule.name == "plateau"
        return (self._runner.validator or self._runner).is_asynchronous and not is_decisive

    def _drain_pending(self, keep_count: int = 0) -> None:
        while len(self._pending) > keep_count:
            self._pending.popleft()()

    def _end_steps(self, launched: LaunchedSteps, step: int, progress: ProgressListener) -> None:
        runner = self._runner
        metrics = self._compute_means(runner.wait_for_steps(launched), step)
        _require_finite("loss", metrics["loss"], step)
        progress.update(step, metrics, runner.timed_step_count / runner.step_seconds, self._recipe.batch_size)

    def _launch_validation(self, is_deferred: bool, progress: ProgressListener) -> None:
        runner, weights = self._runner, self._runner.state.weights
        weights = _copy_on_device(weights) if is_deferred else weights  # the next steps donate the state
        batches = runner.validator.iterate_batches(weights) if runner.validator else None
        self._pending.append(
            partial(self._end_epoch, runner.step, runner.carry.totals, weights, batches, is_deferred, progress)
        )

    def _end_epoch(
        self,
        step: int,
        totals: Metrics,
        weights: Weights,
        batches: Iterator[EvalOutputs] | None,
        is_deferred: bool,
        progress: ProgressListener,
    ) -> None:
        runner, recipe = self._runner, self._recipe
        outputs = (concatenate_outputs if is_deferred else self._collect_outputs)(batches) if batches else None
        row = {
            "epoch": len(self.run.epoch_log.rows) + 1,
            "step": step,
            **self._compute_means(runner.read_totals(totals), step),
        }
        if outputs:
            row |= {f"validation_{name}": float(each.mean(dtype=np.float64)) for name, each in outputs.metrics.items()}
            _require_finite("validation loss", row["validation_loss"], step)
            split_metrics = compute_split_metrics(recipe, self.run.classes, self._targets, outputs.predictions)
            row |= {f"validation_{name}": value for name, value in split_metrics.items()}
        row["seconds"] = time.perf_counter() - self._start_time
        epoch_log = self.run.epoch_log.append_steps(jax.device_get(totals) if recipe.log_steps else {}, step)
        epoch_log = epoch_log.append_epoch(row, self._monitor)
        self.run = replace(self.run, epoch_log=epoch_log, steps=step)
        if not (recipe.keep_best and epoch_log.epochs_since_best):
            self._kept_weights, self._validation_outputs = weights if is_deferred else _copy_on_device(weights), outputs
        current = replace(self.run, weights=runner.get_weights(weights)) if self._callbacks else self.run
        results = [callback(current) for callback in self._callbacks]
        if all_reduce_max(any(isinstance(result, bool | np.bool_) and bool(result) for result in results)):
            self.run = replace(self.run, epoch_log=replace(epoch_log, was_stopped=True))
        if epoch_log.should_reduce_learning_rate(recipe):
            runner.replace_state(rate=copy_to_host(runner.state.rate) * np.float32(recipe.schedule.factor))
        progress.end_epoch(row, is_last=self.is_complete)

    def _copy_kept_weights(self) -> None:
        if self._kept_weights:
            self.run, self._kept_weights = replace(self.run, weights=self._runner.get_weights(self._kept_weights)), None
            weight_sum = sum(float(leaf.sum()) for leaf in jax.tree.leaves(self.run.weights))
            _require_finite("sum of the weights", weight_sum, self.run.steps)

    def _collect_outputs(self, batches: Iterator[EvalOutputs]) -> EvalOutputs:
        collected = []
        for outputs in batches:
            collected.append(outputs)
            self._poll_interrupt_and_saver()
        return concatenate_outputs(collected)

    def _run_evaluator(self, evaluator: BatchEvaluator, weights: Weights) -> EvalOutputs:
        while all_reduce_max(bool(wait([evaluator.compilation], timeout=0.1).not_done)):
            self._poll_interrupt_and_saver()
        return self._collect_outputs(evaluator.iterate_batches(weights))

    def _compute_means(self, totals: dict[str, float], step: int) -> dict[str, float]:
        return {name: total / (step - self.run.epoch_log.step) for name, total in totals.items()}

    def _poll_interrupt_and_saver(self) -> None:
        if signal_number := all_reduce_max(self._interrupt.signal):
            self._interrupt.signal = signal_number
            self._drain_pending()
            if self._saver:
                self._saver.save(self.build_checkpoint(finished=False))
                log.warning("Saved at step %d. Resume (--resume) to continue.", self._runner.step)
            self._interrupt.deliver()
        if self._saver and self._runner.step > self._saved_step and all_reduce_max(self._saver.is_due):
            self._saved_step = self._runner.step
            self._drain_pending()
            self._saver.save_in_background(self.build_checkpoint(finished=False))


def _copy_on_device(weights: Weights) -> Weights:
    return jax.device_put(weights, jax.tree.map(attrgetter("sharding"), weights), may_alias=False)


def _require_finite(name: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        raise DivergenceError(
            f"Training diverged: the {name} became NaN or infinite by step {step:,}. "
            "Lower optimizer.learning_rate, or check the data for extreme values."
        )
