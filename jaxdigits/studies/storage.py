"""The study directory: `study.json`, a run directory for each trial, and `scores.npz`.

The string keys and file names in this module are study format 1. They do not follow renamed Python identifiers.
"""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from json import dumps
from pathlib import Path
from typing import Any

import numpy as np
import optax

from jaxdigits.checkpoint.records import read_record, write_record
from jaxdigits.checkpoint.run_directory import STUDY_FILE, RunDirectory
from jaxdigits.errors import UserError
from jaxdigits.recipes.config import Recipe
from jaxdigits.recipes.custom_objects import ModelSource
from jaxdigits.recipes.overrides import diff_configs
from jaxdigits.runs.manifest import EXECUTION_SETTINGS, encode_recipe, get_stored_settings, restore_recipe
from jaxdigits.runs.persistence import decode_evaluations, load_run
from jaxdigits.runs.run import Run
from jaxdigits.runs.saving import encode_evaluations
from jaxdigits.studies.study import Study
from jaxdigits.studies.trial import Trial, select_best_trials
from jaxdigits.utils.filesystem import PathLike, is_gcs_path, list_names, translate_storage_errors, write_atomically

FORMAT = 1

Record = dict[str, Any]

_SCORES_FILE = "scores.npz"
# The stored keys of a trial, which are also its public attributes. Release 0.1.0 did not write the last two.
_TRIAL_KEYS = (
    "seed",
    "fold",
    "candidate",
    "settings",
    "scores",
    "weights_sha256",
    "error",
    "ranked_by",
    "higher_is_better",
)


def load(
    path: PathLike, *, model: ModelSource | None = None, optimizer: optax.GradientTransformation | None = None
) -> Run | Study:
    """Load a run or a study, on any devices. No code is stored, so custom code must be passed again.

    Args:
        path: A local directory or a `gs://` URL.
        model: The `model` that `fit` was given, if it is or includes custom code.
        optimizer: The custom Optax transformation. It is needed only to train with the run's recipe again.

    Returns:
        A `Study` if `path` contains one, else a `Run`.

    Raises:
        UserError: `path` is missing, corrupt or an unfinished study, or `model` is missing or differs.
    """
    code: dict[str, Any] = {"model": model, "optimizer": optimizer}
    return StudyDirectory(path).read(**code) if RunDirectory(path).contains_study else load_run(path, **code)


def encode_plan(recipe: Recipe, candidates: list[Record], folds: int | None, seeds: list[int], data: Record) -> Record:
    """Return the record that identifies a study. The test split is not part of it, so it may change on resume."""
    splits, folds = data["splits"] | {"test": None}, folds and int(folds)
    return encode_recipe(recipe) | {"candidates": candidates, "folds": folds, "seeds": seeds, "data": splits}


class StudyDirectory:
    """Each study trains in a new `members-N/`, so the previous one stays loadable until the new one has finished."""

    def __init__(self, path: PathLike) -> None:
        self._root = RunDirectory(path)  # for its checks and its lock
        self.path, self._record_path = self._root.path, self._root.path / STUDY_FILE

    def require_usable(self, may_contain_study: bool) -> None:
        if self._root.contains_run:
            raise UserError(f"{self.path} holds a single run. Choose another directory for this study.")
        if self._has_checkpoints(self._read_record()) and not may_contain_study:
            hint = "Continue it with resume (--resume), or replace it (--overwrite)."
            raise UserError(f"{self.path} already holds a study. {hint}")
        self._root.require_writable()

    def select_recipe(self, requested: Recipe) -> Recipe:
        """Return the recipe to resume with: the stored one, unless it differs in a setting that the user gave."""
        record = self._read_record()
        return restore_recipe(record["plan"], requested) if self._has_checkpoints(record) else requested

    def is_ranked_by_metric(self) -> bool:
        """Return whether the current plan has a stored result without `ranked_by`, like every sweep of 0.1.0."""
        record = self._read_record()
        has_result = record["result"] and record["result"]["folder"] == record["folders"][-1]
        return has_result and not any(trial.get("ranked_by") for trial in record["result"]["members"])

    @contextmanager
    def open_for_training(self, plan: Record, resume: bool) -> Iterator[Path]:
        """Lock the directory, store `plan`, and yield the parent of the trials' run directories."""
        with self._root.locked():
            record = self._read_record()
            if resume and self._has_checkpoints(record):
                self._require_same_plan(record["plan"], plan)
            else:
                used = {*record["folders"], *list_names(self.path)}
                record["folders"].append(next(name for n in count(1) if (name := f"members-{n}") not in used))
            write_record(self._record_path, record | {"plan": plan}, FORMAT)
            directory = self.path / record["folders"][-1]
            if not is_gcs_path(directory):  # a bucket has no directories
                directory.mkdir(exist_ok=True)
            yield directory

    def write_result(self, study: Study) -> None:
        """Commit `study`, then delete the study that it replaces."""
        record = self._read_record()
        *previous, current = record["folders"]
        arrays: dict[str, Any] = {} if study.folds is None else {"folds": study.folds}
        for trial, run in zip(study.chosen, study.runs, strict=True):
            arrays |= encode_evaluations(run, f"{trial.name}.")
        with write_atomically(self.path / current / _SCORES_FILE) as temporary_path:
            np.savez(temporary_path, **arrays)
        trials = [{key: getattr(trial, key) for key in _TRIAL_KEYS} for trial in study.members]
        result = {"folder": current, "members": trials, "data": study.data, "seconds": study.seconds}
        write_record(self._record_path, record | {"folders": [current], "result": result}, FORMAT)
        for name in previous:
            with translate_storage_errors(f"delete {self.path / name}"):
                _delete_trials(self.path / name)
            self._root.remove_file("report.html")

    def read(self, **custom_objects: Any) -> Study:
        """Load the last finished study. `custom_objects` are the keyword arguments of `load_run`."""
        if not (result := self._read_record()["result"]):
            raise UserError(f"The study in {self.path} is unfinished. Run it again with resume (--resume).")
        trials = tuple(
            Trial(**{key: record[key] for key in _TRIAL_KEYS if key in record}) for record in result["members"]
        )
        arrays, runs = _read_scores(self.path / result["folder"] / _SCORES_FILE), []
        for trial in select_best_trials(trials):
            run = load_run(self.path / result["folder"] / trial.name, **custom_objects)
            if run.weights_sha256 != trial.weights_sha256:
                raise UserError(f"{run.path} has changed since the study ended. Restore a copy, or train it again.")
            runs.append(replace(run, **decode_evaluations(arrays, run.classes, f"{trial.name}.")))
        return Study(tuple(runs), trials, result["data"], arrays.get("folds"), self.path, result["seconds"])

    def _has_checkpoints(self, record: Record) -> bool:
        """A study that failed before its first checkpoint counts as absent."""
        with translate_storage_errors(f"read {self.path}"):
            return any(trial.contains_run for name in record["folders"] for trial in _list_trials(self.path / name))

    def _require_same_plan(self, stored: Record, requested: Record) -> None:
        """Raise `UserError` if the plans differ, except by added seeds or `EXECUTION_SETTINGS`."""
        ignored = {"explicit_settings", *(f"recipe.{key}" for key in EXECUTION_SETTINGS)}
        ignored |= {"seeds"} if set(stored["seeds"]) <= set(requested["seeds"]) else set()
        changes = diff_configs(stored | {"recipe": get_stored_settings(stored)}, requested)
        if texts := [f"{key} was {dumps(old)}, now {dumps(new)}" for key, old, new in changes if key not in ignored]:
            hint = "Revert that, choose another directory, or overwrite (--overwrite)."
            raise UserError(f"Cannot resume {self.path} as another study: {'; '.join(texts)}. {hint}")

    def _read_record(self) -> Record:
        empty: Record = {"folders": [], "plan": None, "result": None}
        return read_record(self._record_path, FORMAT) if self._root.contains_study else empty


def _read_scores(path: Path) -> dict[str, np.ndarray]:
    with translate_storage_errors(f"read {path}"):
        content = path.read_bytes() if path.name in list_names(path.parent) else b""
    try:
        return dict(np.load(io.BytesIO(content)))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{path} is missing or corrupt. Resume (--resume) the study to rebuild it.") from None


def _list_trials(directory: Path) -> Iterator[RunDirectory]:
    paths = (directory / name for name in list_names(directory))
    return (RunDirectory(path) for path in paths if "run.json" in list_names(path))


def _delete_trials(directory: Path) -> None:
    """Delete the study's files under `directory`, and the directories that this leaves empty."""
    (directory / _SCORES_FILE).unlink(missing_ok=True)
    for trial in _list_trials(directory):
        trial.keep_only([])
        for name in ("report.html", "run.json", ".lock"):
            trial.remove_file(name)
    if not is_gcs_path(directory):
        for path in (*directory.glob("*/checkpoints"), *directory.glob("*"), directory):
            with suppress(OSError):
                path.rmdir()
