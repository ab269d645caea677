"""`repeat`, `cross_validate` and `sweep`. Each runs one trial for every candidate, fold and seed."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from numbers import Integral
from typing import Any, Unpack

import jax
import numpy as np

from jaxdigits.checkpoint.run_directory import RunDirectory
from jaxdigits.core.data_spec import Examples
from jaxdigits.core.prepare_data import PreparedSplits
from jaxdigits.data import Dataset, DataSource, load_data
from jaxdigits.distributed.devices import get_devices
from jaxdigits.errors import UserError, log
from jaxdigits.inference.api import build_evaluation, compute_outputs
from jaxdigits.recipes import presets
from jaxdigits.recipes.config import Recipe, RecipeSettings
from jaxdigits.runs.manifest import build_data_record
from jaxdigits.runs.monitor import Monitor, validate_metrics
from jaxdigits.runs.run import Run
from jaxdigits.studies.cross_validation import assign_folds, get_foldable_examples, hold_out_fold
from jaxdigits.studies.executor import Outcome, run_trials
from jaxdigits.studies.search_space import check_trial_count, encode_settings, generate_candidates
from jaxdigits.studies.storage import StudyDirectory, encode_plan
from jaxdigits.studies.study import Study
from jaxdigits.studies.trial import Trial, select_best_trials
from jaxdigits.training.api import RunOptions, prepare_training, validate_output_options
from jaxdigits.training.callbacks import Callback, validate_callbacks
from jaxdigits.training.job import Job
from jaxdigits.utils.filesystem import PathLike
from jaxdigits.utils.hashing import compute_sha256

Seeds = int | Iterable[int]

_MAX_STACK_SIZE = 256  # each member has a thread


class StudyOptions(RunOptions, total=False):
    vectorize: int


def repeat(recipe: Recipe | PathLike, data: DataSource, seeds: Seeds = 5, **options: Unpack[StudyOptions]) -> Study:
    """Train `recipe` once for each seed, on the same splits.

    Args:
        recipe: A recipe's name, a TOML file or a `Recipe`.
        data: Anything that `load_data` takes.
        seeds: A list of seeds, or a number of consecutive seeds that starts at the recipe's `seed`.
        **options: As for `fit`, except `init` and `tensorboard`. Each member trains on one device, so `devices` limits
            how many train concurrently. A `callback` that returns True stops only its member. `resume` may add seeds.
            `vectorize` is the maximum number of members that train in one program under `vmap`, by default 1.

    Returns:
        The study, with each member's scores, their statistics and their ensemble.

    Raises:
        UserError: An argument or the data is invalid, `out` cannot be used, or every member diverged.
        KeyboardInterrupt: On Ctrl-C, after each running member's checkpoint is saved.
    """
    return _run_study(recipe, data, seeds, None, None, None, **options)


def cross_validate(
    recipe: Recipe | PathLike, data: DataSource, folds: int = 5, *, seeds: Seeds = 1, **options: Unpack[StudyOptions]
) -> Study:
    """Run stratified k-fold cross-validation: train without each fold of the training data, and evaluate on it.

    Args:
        recipe: A recipe's name, a TOML file or a `Recipe`. Its `split_seed` determines the folds.
        data: Anything that `load_data` takes.
        folds: The number of folds.
        seeds: The seeds to train for each fold, as for `repeat`.
        **options: As for `repeat`.

    Returns:
        The study, whose validation scores are out-of-fold.

    Raises:
        UserError: As for `repeat`, or `folds` is below 2 or above the number of examples.
    """
    return _run_study(recipe, data, seeds, folds, None, None, **options)


def sweep(
    recipe: Recipe | PathLike,
    data: DataSource,
    space: Mapping[str, Any],
    *,
    trials: int | None = None,
    seeds: Seeds = 1,
    folds: int | None = None,
    **options: Unpack[StudyOptions],
) -> Study:
    """Search for the best settings on validation data, and evaluate only the best candidate on test data.

    Args:
        recipe: A recipe's name, a TOML file or a `Recipe`. Its `monitor` ranks the candidates.
        data: Anything that `load_data` takes.
        space: For each dotted key of the recipe, a list of values or a SciPy distribution.
        trials: The number of candidates to sample at random. Defaults to the whole grid.
        seeds: The seeds to train for each candidate, as for `repeat`.
        folds: If given, rank the candidates by cross-validation with this many folds.
        **options: As for `repeat`.

    Returns:
        The study, whose `runs` and `best_settings` are those of the best candidate.

    Raises:
        UserError: As for `repeat`, `space` is invalid, or there are neither validation examples nor folds.
    """
    return _run_study(recipe, data, seeds, folds, space or {}, trials, **options)


def _run_study(
    source: Recipe | PathLike,
    data: DataSource,
    seeds: Seeds,
    fold_count: int | None,
    space: Mapping[str, Any] | None,
    candidate_count: int | None,
    /,
    *,
    test: DataSource | None = None,
    target: str | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    devices: int | None = None,
    platform: str | None = None,
    progress: bool = True,
    callback: Callback | Sequence[Callback] | None = None,
    vectorize: int = 1,
    **settings: Unpack[RecipeSettings],
) -> Study:
    start_time, recipe = time.perf_counter(), presets.recipe(source).replace(settings)
    validate_output_options(recipe, out, resume, overwrite)
    callbacks = _serialize_callbacks(validate_callbacks(callback))
    if isinstance(vectorize, bool) or not isinstance(vectorize, Integral) or not 1 <= vectorize <= _MAX_STACK_SIZE:
        raise UserError(f"vectorize must be a member count from 1 to {_MAX_STACK_SIZE}, got vectorize={vectorize!r}.")
    if directory := None if out is None else StudyDirectory(out):
        directory.require_usable(resume or overwrite)
        recipe = directory.select_recipe(recipe) if resume else recipe
    seeds = _expand_seeds(seeds, recipe)
    candidates = [{}] if space is None else generate_candidates(space, candidate_count, recipe.seed)
    check_trial_count(len(candidates) * len(seeds) * (fold_count or 1))
    recipes = [recipe.replace(candidate) for candidate in candidates]
    candidates = [*map(encode_settings, candidates, recipes)]
    available = _select_devices(platform, devices)

    dataset = load_data(data, target=target)
    splits = [prepare_training(each, dataset, test) for each in recipes]
    folds = None if fold_count is None else assign_folds(splits[0], fold_count, recipe.split_seed)
    if space and folds is None and splits[0].validation is None:
        raise UserError("A sweep needs validation examples, and there are none. Set `validation`, or use folds.")
    trials, jobs, monitors = [], [], {}
    for index, fold in product(range(len(recipes)), range(fold_count) if fold_count else [None]):
        prepared = splits[index]._replace(test=None) if space else splits[index]  # so that it cannot affect the ranking
        prepared = prepared if fold is None else hold_out_fold(recipes[index], prepared, folds == fold)
        monitors[index] = validate_metrics(recipes[index], prepared, has_folds=fold is not None)
        data_record = build_data_record(prepared, dataset)
        trials += [Trial(seed, fold, index if space else None, candidates[index]) for seed in seeds]
        jobs += [Job(recipes[index].replace(seed=seed), prepared, data_record, callbacks=callbacks) for seed in seeds]
    available = available[: len(jobs)]
    plan, load_time = encode_plan(recipe, candidates, fold_count, seeds, jobs[0].data_record), time.perf_counter()

    with directory.open_for_training(plan, resume) if directory else nullcontext() as parent:
        if parent:
            jobs = [job._replace(directory=RunDirectory(parent / t.name)) for t, job in zip(trials, jobs, strict=True)]
        outcomes, train_time = run_trials(trials, jobs, available, vectorize, progress), time.perf_counter()
        may_rank_by_monitor = not (directory and directory.is_ranked_by_metric())  # a resume keeps the ranking
        runs, members = _evaluate_trials(trials, outcomes, monitors, splits, folds, platform, may_rank_by_monitor)
        data_record = _build_data_record(splits[select_best_trials(members)[0].candidate or 0], dataset, folds)
        seconds = _summarize_timings(
            outcomes, min(len(jobs), len(available) * vectorize), start_time, load_time, train_time
        )
        study = Study(runs, members, data_record, folds, directory.path if directory else None, seconds)
        if directory:
            directory.write_result(study)
    return study


def _expand_seeds(seeds: Any, recipe: Recipe) -> list[int]:
    check_trial_count(int(seeds) if isinstance(seeds, Integral) else 0)
    values = range(recipe.seed, recipe.seed + int(seeds)) if isinstance(seeds, Integral) else seeds
    validated = [recipe.replace(seed=seed).seed for seed in values] if isinstance(values, Iterable) else []
    if not validated or len(set(validated)) < len(validated):
        raise UserError(f"seeds must be a count of 1 or more, or a list of distinct seeds, got seeds={seeds!r}.")
    return validated


def _serialize_callbacks(callbacks: Sequence[Callback]) -> list[Callback]:
    """Members train in several threads, so one lock ensures that no two callbacks run concurrently."""
    lock = threading.Lock()

    def call_with_lock(callback: Callback, run: Run) -> object:
        with lock:
            return callback(run)

    return [partial(call_with_lock, callback) for callback in callbacks]


def _select_devices(platform: str | None, count: int | None) -> list[Any]:
    devices = get_devices(platform)
    if jax.process_count() > 1:
        raise UserError("A study runs on one host. Start one on each, with other seeds and without jax.distributed.")
    if count is not None and not 1 <= count <= len(devices):
        raise UserError(f"Cannot use {count} devices: choose from 1 to {len(devices)}. Run `jaxdigits devices`.")
    return devices[:count]


def _evaluate_trials(
    trials: Sequence[Trial],
    outcomes: Sequence[Outcome],
    monitors: Mapping[int, Monitor],
    splits: Sequence[PreparedSplits],
    folds: np.ndarray | None,
    platform: str | None,
    may_rank_by_monitor: bool,
) -> tuple[tuple[Run, ...], tuple[Trial, ...]]:
    """Evaluate each run on its fold, then a sweep's best runs on the test split. Return those runs, and all trials."""
    by_name: dict[str, Any] = {trial.name: outcome for trial, outcome in zip(trials, outcomes, strict=True)}
    diverged = [name for name, outcome in by_name.items() if not isinstance(outcome, Run)]
    if len(diverged) == len(trials):
        raise UserError(f"No member finished. {outcomes[0]}")
    if diverged:
        log.warning("These members diverged, and are excluded: %s.", ", ".join(diverged))

    fold_metrics: dict[str, dict[str, float]] = {name: {} for name in by_name}

    def add_evaluation(trial: Trial, split: str, examples: Examples) -> dict[str, float]:
        run = by_name[trial.name]
        outputs = compute_outputs(run, examples, tta=None if split == "test" else 0, platform=platform)
        by_name[trial.name] = replace(run, **{split: build_evaluation(run, split, examples, outputs)})
        return {name: float(values.mean(dtype=np.float64)) for name, values in outputs.metrics.items()}

    def score_trial(trial: Trial) -> Trial:
        outcome, monitor = by_name[trial.name], monitors[trial.candidate or 0]
        return trial.with_outcome(outcome, monitor, fold_metrics[trial.name], may_rank_by_monitor=may_rank_by_monitor)

    for trial in trials:
        if trial.fold is not None and trial.name not in diverged:
            x, y, indices = get_foldable_examples(splits[trial.candidate or 0])
            fold_metrics[trial.name] = add_evaluation(trial, "validation", Examples(x, y, indices[folds == trial.fold]))
    for trial in (best := select_best_trials(map(score_trial, trials))):
        if trial.candidate is not None and (test := splits[trial.candidate].test):
            add_evaluation(trial, "test", test)
    return tuple(by_name[trial.name] for trial in best), tuple(map(score_trial, trials))


def _build_data_record(prepared: PreparedSplits, dataset: Dataset, folds: np.ndarray | None) -> dict[str, Any]:
    """A fingerprint covers a whole array, so `compare` also needs a checksum of the evaluated indices."""
    prepared = prepared if folds is None else prepared._replace(validation=get_foldable_examples(prepared))
    evaluated = {"validation": prepared.validation, "test": prepared.test}
    checksums = {split: each and compute_sha256({}, each.indices.tolist()) for split, each in evaluated.items()}
    return build_data_record(prepared, dataset) | {"rows": checksums}


def _summarize_timings(
    outcomes: Sequence[Outcome], concurrency: int, start_time: float, load_time: float, train_time: float
) -> dict[str, float]:
    """Return `Study.seconds`. The trials' concurrent work counts as its mean."""
    trained = [run.seconds for run in outcomes if isinstance(run, Run) and run.resumed_from_step < run.steps]
    end_time = time.perf_counter()
    seconds = {name: sum(each[name] for each in trained) / concurrency for name in ("compile", "evaluate")}
    seconds |= {"load": load_time - start_time, "evaluate": seconds["evaluate"] + end_time - train_time}
    return seconds | {"train": end_time - start_time - sum(seconds.values()), "total": end_time - start_time}
