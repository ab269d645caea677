"""`fit` and `refit`."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxdigits.checkpoint.run_directory import RunDirectory
from jaxdigits.core.builders import compute_step_counts
from jaxdigits.core.data_spec import encode_split
from jaxdigits.core.memory import check_batch_memory
from jaxdigits.core.prepare_data import PreparedSplits, prepare_splits
from jaxdigits.data import Dataset, DataSource, ImageFiles, load_data, load_labeled_data
from jaxdigits.distributed.devices import get_devices
from jaxdigits.distributed.multihost import propagate_errors
from jaxdigits.errors import UserError
from jaxdigits.inference.api import select_split
from jaxdigits.optim.optimizers import Optimizer
from jaxdigits.optim.schedules import Schedule
from jaxdigits.recipes import presets
from jaxdigits.recipes.config import Recipe, RecipeSettings
from jaxdigits.runs.manifest import build_data_record
from jaxdigits.runs.monitor import validate_metrics
from jaxdigits.runs.persistence import load_run
from jaxdigits.runs.resume_validation import select_recipe
from jaxdigits.runs.run import Ensemble, Run
from jaxdigits.training.callbacks import Callback, open_tensorboard, validate_callbacks
from jaxdigits.training.job import Job, run_job
from jaxdigits.utils.filesystem import PathLike
from jaxdigits.utils.progress import ProgressBar
from jaxdigits.utils.signals import defer_interrupts


class RunOptions(RecipeSettings, total=False):
    """The keyword arguments of `fit` that studies take too."""

    test: DataSource | None
    target: str | None
    out: PathLike | None
    resume: bool
    overwrite: bool
    devices: int | None
    platform: str | None
    progress: bool
    callback: Callback | Sequence[Callback] | None


class FitOptions(RunOptions, total=False):
    """The keyword arguments of `fit`, except `init`."""

    tensorboard: PathLike | None


def fit(
    recipe: Recipe | PathLike,
    data: DataSource,
    *,
    test: DataSource | None = None,
    target: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    init: Run | PathLike | None = None,
    devices: int | None = None,
    platform: str | None = None,
    progress: bool = True,
    callback: Callback | Sequence[Callback] | None = None,
    tensorboard: PathLike | None = None,
    **settings: Unpack[RecipeSettings],
) -> Run:
    """Train `recipe` on `data`, then evaluate the test split once, if there is one.

    Args:
        recipe: A recipe's name, a TOML file or a `Recipe`.
        data: Anything that `load_data` takes.
        test: Labeled data to evaluate in place of the data's own test split.
        target: A table's column to predict. With `init`, it defaults to that run's target, if the data has it.
        out: The output directory, a local path or a `gs://` URL. Without it, nothing is written.
        resume: Start the run in `out`, continue it, or return it if it is finished.
        overwrite: Replace the run in `out`, once the new one has finished.
        init: A run, or its directory, whose weights to start from.
        devices: The maximum number of devices.
        platform: "cpu", "gpu" or "tpu". Defaults to JAX's default backend.
        progress: Whether to show progress on stderr.
        callback: A function, or a list of them, called after each epoch with the run at that epoch's weights.
            If any returns True, the run finishes there.
        tensorboard: A local directory to which each epoch's metrics are logged.
        **settings: Overrides of the recipe, such as `epochs`, `seed` or `checkpoint_interval`.

    Returns:
        The trained run, with its history and its validation and test evaluations.

    Raises:
        UserError: A setting or the data is invalid, `out` cannot be used, or training diverged.
        KeyboardInterrupt: On Ctrl-C, after a checkpoint is saved.
    """
    start_time = time.perf_counter()
    recipe, callbacks = presets.recipe(recipe).replace(settings), validate_callbacks(callback)
    available = get_devices(platform)
    validate_output_options(recipe, out, resume, overwrite)
    with propagate_errors():
        directory = None if out is None else _open_directory(out, resume, overwrite)
        recipe = select_recipe(directory, recipe) if directory and resume else recipe
    if isinstance(init, Ensemble):
        raise UserError("`init` must be one run, got a study. Pass one of study.runs.")
    source_run = init if isinstance(init, Run | None) else load_run(init, model=recipe.custom_objects.get("model"))
    dataset = _load_dataset(data, target, source_run)
    prepared = prepare_training(recipe, dataset, test, source_run)
    validate_metrics(recipe, prepared)
    with open_tensorboard(tensorboard) as log_history:
        callbacks = callbacks if tensorboard is None else [log_history, *callbacks]
        record, load_seconds = build_data_record(prepared, dataset), time.perf_counter() - start_time
        job = Job(recipe, prepared, record, directory, resume, source_run, callbacks, progress, load_seconds)
        run = run_job(job, available, devices, defer_interrupts(), partial(_build_progress_bar, enabled=progress))
        log_history(run)  # a run that was already finished had no epoch
    return run


def refit(run: Run, data: DataSource, **options: Unpack[FitOptions]) -> Run:
    """Continue from `run` on the training and validation examples together, and never on test examples.

    The learning rate follows a cosine from a tenth of the recipe's to zero.

    Args:
        run: The run whose weights and recipe to start from.
        data: The data that `run` was trained on.
        **options: As for `fit`. `epochs` defaults to 3.

    Returns:
        The new run, which has no validation evaluation.

    Raises:
        UserError: As for `fit`, or `run` is not a `Run`.
    """
    if not isinstance(run, Run):
        hint = "Pass a result of fit or load, or one of study.runs."
        raise UserError(f"refit expects a Run, got {type(run).__name__}. {hint}")
    recipe = run.recipe.replace(refit=True, epochs=3, validate_every=None, schedule=Schedule("cosine"), patience=None)
    if isinstance(recipe.optimizer, Optimizer):
        if recipe.replace(schedule=options.get("schedule")).schedule.function:  # it sets the learning rate itself
            learning_rate = Optimizer(recipe.optimizer.name).learning_rate
        else:
            learning_rate = _find_peak_learning_rate(run, recipe.optimizer) / 10
        recipe = recipe.replace({"optimizer.learning_rate": learning_rate})
    recipe = recipe.with_explicit_settings(recipe.explicit_settings - {"checkpoint_interval"})
    return fit(recipe, data, init=run, **options)


def validate_output_options(recipe: Recipe, out: PathLike | None, resume: bool, overwrite: bool) -> None:
    if resume and overwrite:
        raise UserError("Choose one of resume and overwrite.")
    if out is None and resume:
        raise UserError("resume needs the run's directory as `out` (--out).")
    if out is None and recipe.checkpoint_interval is not None and recipe.is_explicit("checkpoint_interval"):
        raise UserError("checkpoint_interval has no effect without `out` (--out), since nothing is saved.")


def prepare_training(
    recipe: Recipe, data: Dataset, test: DataSource | None, source_run: Run | None = None
) -> PreparedSplits:
    if recipe.image_size and not source_run and any(isinstance(split.x, ImageFiles) for split in data.splits.values()):
        check_batch_memory(recipe, (*recipe.image_size, 1))  # before minutes of decoding
    prepared = prepare_splits(recipe, data, source_run.problem if source_run else None)
    if prepared.validation is None and (recipe.patience or recipe.schedule.name == "plateau"):
        raise UserError("`patience` and schedule=plateau need validation examples, and there are none.")
    if test is None:
        return prepared
    _, split = select_split(load_labeled_data(test, prepared.spec.inputs.target), labeled=True)
    return prepared._replace(test=encode_split(split, prepared.spec.inputs, prepared.spec.build_task(recipe)))


def _find_peak_learning_rate(run: Run, optimizer: Optimizer) -> float:
    if not (function := run.recipe.schedule.function):
        return optimizer.learning_rate
    if run.epoch_log.rows:  # a loaded run lacks the function, and a result of `make_run` lacks the history
        return run.history.learning_rate.max()
    return float(jax.vmap(function)(jnp.arange(run.steps + 1)).max())


def _open_directory(out: PathLike, resume: bool, overwrite: bool) -> RunDirectory:
    directory = RunDirectory(out)
    if directory.contains_study:
        raise UserError(f"{out} holds a study. Choose another directory for this run.")
    if directory.contains_run and not (resume or overwrite):
        raise UserError(f"{out} already holds a run. Continue it with resume (--resume), or replace it (--overwrite).")
    if jax.process_index() == 0 and not (resume and directory.contains_run):  # a finished run needs no write access
        directory.require_writable()
    return directory


def _load_dataset(data: DataSource, target: str | None, source_run: Run | None) -> Dataset:
    """Without `target`, a warm start uses the target column and the .npz keys of `source_run` if they exist."""
    if source_run is None or target is not None:
        return load_data(data, target=target)
    if keys := source_run.data["keys"]:
        with suppress(UserError):
            return load_labeled_data(data, source_run.problem.inputs.target, keys)
    return load_labeled_data(data, source_run.problem.inputs.target)


def _build_progress_bar(run: Run, mesh: Mesh, enabled: bool) -> ProgressBar:
    _, steps_per_epoch, step_count = compute_step_counts(run.recipe, run.problem.example_count)
    size = f"{run.problem.example_count:,} examples, {step_count:,} steps"
    size += f", from step {run.steps:,}" if run.steps else ""
    title = f"Training {run.recipe.name} on {mesh.size} x {mesh.devices.flat[0].device_kind}: {size}"
    enabled, epoch_count = enabled and jax.process_index() == 0, math.ceil(step_count / steps_per_epoch)
    return ProgressBar(title, step_count, enabled=enabled, epoch_count=epoch_count, monitor=run.recipe.monitor)
