"""Restoring a `Run` from a checkpoint, and loading one from its directory."""

from typing import Any

import numpy as np
import optax

from jaxdigits.checkpoint import schema
from jaxdigits.checkpoint.run_directory import RunDirectory, StoredRun
from jaxdigits.checkpoint.schema import EVALUATION_KEYS
from jaxdigits.checkpoint.serialization import Checkpoint
from jaxdigits.core.learner import Learner
from jaxdigits.core.probes import require_same_model
from jaxdigits.core.train_state import Weights
from jaxdigits.data import Classes
from jaxdigits.distributed.devices import setup
from jaxdigits.errors import UserError, log
from jaxdigits.evaluation.metrics import make_evaluation
from jaxdigits.models.protocol import infer_variable_shapes
from jaxdigits.recipes.custom_objects import CUSTOM_KEY, MissingCode, ModelSource
from jaxdigits.runs.epoch_log import EpochLog
from jaxdigits.runs.manifest import decode_recipe
from jaxdigits.runs.run import Run
from jaxdigits.runs.saving import RUN_KEYS
from jaxdigits.utils.filesystem import PathLike
from jaxdigits.utils.hashing import Arrays


def load_run(
    path: PathLike, *, model: ModelSource | None = None, optimizer: optax.GradientTransformation | None = None
) -> Run:
    """Implement `jaxdigits.load` for the directory of a single run."""
    setup()  # restoring initializes JAX's backend, after which the device count is fixed
    stored = RunDirectory(path).read()
    recipe, custom = decode_recipe(stored.manifest)
    if "model" in custom and model is None:
        description = custom["model"][CUSTOM_KEY]
        raise UserError(f"{path} was trained with a custom module, {description}. Open it with load(path, model=...).")
    if model is not None and "model" not in custom:
        raise UserError(f"{path} was trained with built-in layers, so `model` has no effect. Remove it.")
    missing = custom.keys() & {"optimizer", "loss"}
    code: dict[str, Any] = {key: MissingCode(key, custom[key][CUSTOM_KEY]) for key in missing}
    code |= {key: value for key, value in (("model", model), ("optimizer", optimizer)) if value is not None}
    recipe = recipe.replace(code, schedule=recipe.schedule).with_explicit_settings(recipe.explicit_settings)
    learner = Learner(recipe, schema.decode_data_spec(stored.manifest["problem"]))
    run = decode_run(stored, learner)
    require_same_model(learner, run.weights, run.probes, str(path))
    if not run.probes and "model" in custom and recipe.to_dict()["model"] != custom["model"]:
        log.warning("%s was trained with %s, and is opened with another module.", path, custom["model"][CUSTOM_KEY])
    if has_training_state(stored) and not is_finished(stored, learner):
        log.warning("%s is unfinished, at step %d. Resume it to continue.", path, run.steps)
    return run


def decode_run(stored: StoredRun, learner: Learner) -> Run:
    arrays, metadata = stored.checkpoint
    template = Weights.from_variables(infer_variable_shapes(learner.model), schema.decode_scaling(arrays))
    return Run(
        learner.recipe,
        learner.problem,
        schema.restore_tree(template, arrays, "weights"),
        arrays.get("training_hashes", np.zeros(0, np.uint64)),  # a checkpoint omits empty arrays
        stored.manifest["data"],
        stored.manifest["environment"],
        stored.path,
        _decode_epoch_log(stored.checkpoint),
        **{key: metadata[key] for key in RUN_KEYS},
        probes=_select_arrays(arrays, "probes."),
        **decode_evaluations(arrays, learner.classes),
    )


def has_training_state(stored: StoredRun) -> bool:
    """Return whether training can continue from `stored`. It cannot from a directory that `Run.save` wrote."""
    return "training.state.step" in stored.checkpoint.arrays


def is_finished(stored: StoredRun, learner: Learner) -> bool:
    """Return whether the run is trained for as long as `learner` specifies, and evaluated."""
    is_complete = _decode_epoch_log(stored.checkpoint).is_complete(learner.recipe, learner.step_counts.total)
    return stored.checkpoint.metadata["finished"] and is_complete


def decode_evaluations(arrays: Arrays, classes: Classes | None, prefix: str = "") -> dict[str, Any]:
    """Invert `encode_evaluations`, and return each evaluation by its split."""
    splits = [split for split in ("validation", "test") if f"{prefix}{split}.outputs" in arrays]
    fields = {split: {key: arrays[f"{prefix}{split}.{key}"] for key in EVALUATION_KEYS} for split in splits}
    return {split: make_evaluation(**fields[split], classes=classes, split=split) for split in splits}


def _decode_epoch_log(checkpoint: Checkpoint) -> EpochLog:
    metadata, step_metrics = checkpoint.metadata, _select_arrays(checkpoint.arrays, "step_metrics.")
    return EpochLog(tuple(metadata["history"]), metadata["best_epoch"], metadata["stopped"], step_metrics)


def _select_arrays(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
