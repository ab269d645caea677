"""The `Run`, a trained model with what is needed to use and reproduce it, and an `Ensemble` of runs."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdigits.checkpoint.schema import encode_value, flatten_tree
from jaxdigits.core.data_spec import DataSpec
from jaxdigits.core.train_state import Weights
from jaxdigits.data import Classes
from jaxdigits.evaluation.metrics import Evaluation
from jaxdigits.recipes.config import Recipe
from jaxdigits.runs.epoch_log import EpochLog
from jaxdigits.runs.saving import save_run
from jaxdigits.utils.filesystem import PathLike
from jaxdigits.utils.formatting import TextTable
from jaxdigits.utils.hashing import Arrays, compute_sha256

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A trained model with its recipe, history and evaluations, as `fit`, `load` and `make_run` return it.

    Attributes:
        recipe: The settings that it was trained with.
        problem: The input format, the classes and the number of training examples.
        weights: NumPy arrays: the best epoch's with `keep_best`, else the latest.
        training_hashes: The hashes of the training examples, by which `evaluate` recognizes them.
        data: Each split's size and fingerprint, and the data's `source` and `target` if it had a path or a name.
        environment: `platform`, `devices`, `device_kind`, `lowering` and `versions`.
        path: The output directory, if there is one.
        steps: The number of steps taken.
        resumed_from_step: The step at which this process resumed, or 0.
        validation: The evaluation on the validation split, if there is one.
        test: The evaluation on the test split, if there is one.
        seconds: The time spent on `load`, `compile`, `train` and `evaluate`, and the `total`.
        examples_per_second: The throughput within training steps.
    """

    recipe: Recipe
    problem: DataSpec
    weights: Weights
    training_hashes: np.ndarray
    data: dict[str, Any]
    environment: dict[str, Any]
    path: Path | None = None
    epoch_log: EpochLog = field(default_factory=EpochLog, repr=False)
    steps: int = 0
    resumed_from_step: int = 0
    validation: Evaluation | None = None
    test: Evaluation | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    examples_per_second: float | None = None
    probes: Arrays = field(default_factory=dict, repr=False)

    @property
    def classes(self) -> Classes | None:
        """The class names, in the order of the outputs. None for a regression."""
        return self.problem.classes

    @property
    def best_epoch(self) -> int | None:
        """The best epoch by `monitor`, from 1. None without validation."""
        return self.epoch_log.best_epoch or None

    @property
    def history(self) -> "pd.DataFrame":
        """The training and validation metrics, with a row for each epoch."""
        import pandas as pd

        return pd.DataFrame(list(self.epoch_log.rows))

    @property
    def step_history(self) -> "pd.DataFrame":
        """With `log_steps`, the training metrics and `gradient_norm` of each step, indexed by step from 1."""
        import pandas as pd

        table = pd.DataFrame(self.epoch_log.step_metrics).sort_index(axis=1)
        return table.set_axis(pd.RangeIndex(1, len(table) + 1, name="step"))

    @cached_property
    def weights_sha256(self) -> str:
        """The checksum of `weights`."""
        return compute_sha256(flatten_tree(encode_value(self.weights)))

    def save(self, path: PathLike, *, overwrite: bool = False) -> "Run":
        """Write the run to a directory that `load` and `init` accept. It has no optimizer state, so it cannot resume.

        Args:
            path: A local directory or a `gs://` URL.
            overwrite: Whether to replace a run in `path`, once this one is written and verified.

        Returns:
            This run with `path` set.

        Raises:
            UserError: `path` cannot be written, or holds a study, or holds a run and `overwrite` is false.
        """
        return save_run(self, path, overwrite)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `jaxdigits train --json` prints."""
        evaluations = {"validation": self.validation, "test": self.test}
        return {
            "recipe": self.recipe.name,
            "path": self.path and str(self.path),
            **{name: evaluation and evaluation.to_dict() for name, evaluation in evaluations.items()},
            "epochs": len(self.epoch_log.rows),
            "best_epoch": self.best_epoch,
            "steps": self.steps,
            "resumed_from_step": self.resumed_from_step,
            "seconds": self.seconds,
            "examples_per_second": self.examples_per_second,
            **self.environment,
            "weights_sha256": self.weights_sha256,
        }

    def format_overview(self) -> dict[str, str]:
        """Return the recipe, size, length, devices and throughput as text, by label."""
        overview = {
            "Recipe": self.recipe.name,
            "Training rows": f"{self.problem.example_count:,}",
            "Length": f"{len(self.epoch_log.rows):,} epochs, {self.steps:,} steps",
            "Kept epoch": self.recipe.keep_best and self.best_epoch and str(self.best_epoch),
            "Devices": f"{self.environment['devices']} x {self.environment['device_kind']}",
            "Speed": self.examples_per_second and f"{self.examples_per_second:,.0f} examples/s",
        }
        return {label: text for label, text in overview.items() if text}

    def __repr__(self) -> str:
        evaluations = [str(evaluation) for evaluation in (self.validation, self.test) if evaluation]
        return "\n  ".join([f"Run of {self.recipe.name}: {self.format_overview()['Length']}", *evaluations])

    def _repr_html_(self) -> str:
        header, *rows = self.format_overview().items()
        return TextTable(header, rows).__html__() + "".join(e._repr_html_() for e in (self.validation, self.test) if e)


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble:
    """Runs whose predictions are averaged.

    Attributes:
        runs: The members. They have the same input format and classes, and recipes that differ only in the seed.
    """

    runs: tuple[Run, ...]

    @property
    def recipe(self) -> Recipe:
        """The first run's recipe."""
        return self.runs[0].recipe

    @property
    def problem(self) -> DataSpec:
        """The input format and the classes."""
        return self.runs[0].problem

    @property
    def classes(self) -> Classes | None:
        """The class names, in the order of the outputs. None for a regression."""
        return self.problem.classes

    @cached_property
    def training_hashes(self) -> np.ndarray:
        """The hashes of the examples that any run trained on."""
        return np.unique(np.concatenate([run.training_hashes for run in self.runs]))


def get_runs(source: Run | Ensemble) -> tuple[Run, ...]:
    return source.runs if isinstance(source, Ensemble) else (source,)
