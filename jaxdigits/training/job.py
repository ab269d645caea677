"""Running one training job on prepared data: start or resume, train, evaluate and save."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdigits import prng
from jaxdigits.checkpoint.run_directory import Manifest, RunDirectory, StoredRun
from jaxdigits.checkpoint.saver import CheckpointSaver
from jaxdigits.checkpoint.schema import restore_tree
from jaxdigits.core.learner import Learner
from jaxdigits.core.memory import translate_oom_errors
from jaxdigits.core.prepare_data import PreparedSplits
from jaxdigits.data import hash_examples
from jaxdigits.distributed.devices import choose_mesh
from jaxdigits.distributed.multihost import propagate_errors, require_same_on_all_hosts
from jaxdigits.distributed.sharding import get_platform
from jaxdigits.errors import UserError
from jaxdigits.recipes.config import Recipe
from jaxdigits.runs.manifest import build_manifest
from jaxdigits.runs.persistence import decode_run, is_finished
from jaxdigits.runs.resume_validation import require_same_run, select_stored_run
from jaxdigits.runs.run import Run
from jaxdigits.training.callbacks import Callback
from jaxdigits.training.epoch_loop import EpochLoop
from jaxdigits.training.model_stack import ModelStack
from jaxdigits.training.step_runner import StepRunner
from jaxdigits.training.transfer import build_runner
from jaxdigits.training.warm_start import require_same_architecture, transfer_weights
from jaxdigits.utils.progress import ProgressListener
from jaxdigits.utils.signals import Interrupt


class SaveError(UserError):
    """Training finished, but its result could not be written. The attribute `run` holds it."""

    run: Run


class Job(NamedTuple):
    recipe: Recipe
    prepared: PreparedSplits
    data_record: dict[str, Any]
    directory: RunDirectory | None = None
    resume: bool = True
    source_run: Run | None = None
    callbacks: Sequence[Callback] = ()
    shows_feature_progress: bool = False
    load_seconds: float = 0.0
    stack: ModelStack | None = None


def run_job(
    job: Job,
    devices: list[Any],
    device_count: int | None,
    interrupts: AbstractContextManager[Interrupt],
    build_listener: Callable[[Run, Mesh], ProgressListener],
) -> Run:
    """Run `job` on at most `device_count` of `devices`. `interrupts` is entered once compilation is done."""
    start_time, (recipe, prepared, *_) = time.perf_counter() - job.load_seconds, job
    learner = Learner(recipe, prepared.spec, scaling=prepared.scaling, platform=devices[0].platform)
    mesh = choose_mesh(devices, recipe.batch_size, learner.model, device_count)
    manifest = build_manifest(learner, mesh, job.data_record, job.source_run)
    stored = _read_stored_run(job.directory, manifest) if job.directory and job.resume else None
    if job.directory and stored:
        require_same_run(stored, manifest, learner)
        is_committed = "replaces" not in stored.manifest  # false after a kill at the very end of an overwrite
        has_new_test = manifest["data"]["splits"]["test"] not in (None, stored.manifest["data"]["splits"]["test"])
        if is_committed and is_finished(stored, learner) and not has_new_test:
            return replace(decode_run(stored, learner), resumed_from_step=stored.checkpoint.metadata["steps"])
        with propagate_errors():
            if jax.process_index() == 0:
                job.directory.require_writable()

    with translate_oom_errors(recipe.batch_size):
        run, runner = _resume_run(job, learner, mesh, stored) if stored else _start_run(job, learner, mesh)
        run = replace(run, data=manifest["data"], environment=manifest["environment"])
        with interrupts as interrupt, _open_saver(job, manifest, stored) as saver:
            loop = EpochLoop(run, learner, runner, saver, interrupt, job.callbacks)
            with build_listener(run, mesh) as listener:
                loop.train(listener)
            evaluation_time = time.perf_counter()
            loop.evaluate(prepared.validation, prepared.test)
            seconds = {"load": job.load_seconds, "compile": runner.compile_seconds}
            seconds["evaluate"] = time.perf_counter() - evaluation_time
            if saver:
                loop.run = _record_timings(loop.run, runner, seconds, start_time)
                _save_result(loop, saver)
    return _record_timings(loop.run, runner, seconds, start_time)


def _read_stored_run(directory: RunDirectory, manifest: Manifest) -> StoredRun | None:
    with propagate_errors():
        stored = select_stored_run(directory, manifest)
    checkpoint_id = f"{stored.manifest['id']} {stored.number}" if stored else ""
    require_same_on_all_hosts("checkpoints", checkpoint_id.encode, "`out` must be storage that all hosts share.")
    return stored


def _start_run(job: Job, learner: Learner, mesh: Mesh) -> tuple[Run, StepRunner]:
    train, source_run = job.prepared.train, job.source_run
    if job.recipe.cuda_graph and (platform := get_platform(mesh)) != "gpu":
        raise UserError(f"cuda_graph has no effect on platform={platform}. Remove cuda_graph.")
    if (count := getattr(job.recipe.optimizer, "accumulation_steps", 1)) > (total := learner.step_counts.total):
        problem = f"optimizer.accumulation_steps={count} exceeds the {total:,} steps, so no update would be applied"
        raise UserError(f"{problem}. Lower it, or raise `epochs` or `steps`.")
    if source_run:
        require_same_architecture(source_run, learner)
    initial = source_run.weights if source_run else None
    runner = build_runner(learner, mesh, job.prepared, initial, progress=job.shows_feature_progress, stack=job.stack)
    weights, hashes = runner.get_weights(), np.unique(hash_examples(train.x)[train.indices])
    if source_run:
        weights, hashes = transfer_weights(source_run, weights, learner), np.union1d(hashes, source_run.training_hashes)
        runner.set_weights(weights)
    path = job.directory.path if job.directory else None
    return Run(job.recipe, learner.problem, weights, hashes, {}, {}, path), runner


def _resume_run(job: Job, learner: Learner, mesh: Mesh, stored: StoredRun) -> tuple[Run, StepRunner]:
    run = decode_run(stored, learner)
    runner = build_runner(
        learner, mesh, job.prepared, run.weights, progress=job.shows_feature_progress, stack=job.stack
    )
    template = runner.carry
    runner.restore_carry(restore_tree(prng.unwrap_keys(template), stored.checkpoint.arrays, "training"))
    runner.carry = prng.wrap_keys(runner.carry, like=template)
    return replace(run, validation=None, test=None, probes={}, resumed_from_step=run.steps), runner


@contextmanager
def _open_saver(job: Job, manifest: Manifest, stored: StoredRun | None) -> Iterator[CheckpointSaver | None]:
    if job.directory is None:
        yield None
        return
    with job.directory.locked(), ExitStack() as stack:
        saver = CheckpointSaver(job.directory, manifest, stored, job.recipe.checkpoint_interval)
        stack.callback(saver.wait)
        yield saver


def _record_timings(run: Run, runner: StepRunner, seconds: dict[str, float], start_time: float) -> Run:
    """`train` is the time that is not in `seconds`."""
    total = time.perf_counter() - start_time
    run = replace(run, seconds=seconds | {"train": total - sum(seconds.values()), "total": total})
    if not runner.timed_step_count:
        return run
    return replace(run, examples_per_second=runner.timed_step_count * run.recipe.batch_size / runner.step_seconds)


def _save_result(loop: EpochLoop, saver: CheckpointSaver) -> None:
    try:
        saver.save(loop.build_checkpoint(finished=True))
    except UserError as cause:
        error = SaveError(f"{cause} Fix that, then resume (--resume). In Python, this error's `run` holds the result.")
        error.run = loop.run
        raise error from cause
