"""Converting a `Run` to a checkpoint, and saving one to a directory. `persistence` reads them."""

from dataclasses import replace
from typing import TYPE_CHECKING

import jax

from jaxdigits.checkpoint import schema
from jaxdigits.checkpoint.run_directory import RunDirectory
from jaxdigits.checkpoint.saver import CheckpointSaver
from jaxdigits.checkpoint.schema import EVALUATION_KEYS, encode_value
from jaxdigits.checkpoint.serialization import Checkpoint
from jaxdigits.core.learner import Learner
from jaxdigits.core.probes import compile_probes
from jaxdigits.core.train_state import Carry
from jaxdigits.distributed.multihost import propagate_errors
from jaxdigits.errors import UserError
from jaxdigits.runs.manifest import encode_recipe
from jaxdigits.utils.filesystem import PathLike
from jaxdigits.utils.hashing import Arrays

if TYPE_CHECKING:
    from jaxdigits.runs.run import Run

RUN_KEYS = ("steps", "seconds", "examples_per_second")  # keys of the metadata that are also public attributes


def save_run(run: "Run", path: PathLike, overwrite: bool) -> "Run":
    """Implement `Run.save`. This is a collective."""
    with propagate_errors():
        directory = RunDirectory(path)
        if directory.contains_study:
            raise UserError(f"{path} holds a study. Choose another directory for this run.")
        if directory.contains_run and not overwrite:
            raise UserError(f"{path} already holds a run. Choose another directory, or pass overwrite=True.")
        if jax.process_index() == 0:
            directory.require_writable()
    probes = run.probes or compile_probes(Learner(run.recipe, run.problem), run.weights, training=False)(run.weights)
    run = replace(run, path=directory.path, probes=probes)
    manifest = encode_recipe(run.recipe) | {"problem": encode_value(run.problem), "data": run.data}
    manifest |= {"environment": run.environment, "init_sha256": None}
    with directory.locked():
        CheckpointSaver(directory, manifest, None, None).save(encode_run(run, None, finished=True))
    return run


def encode_run(run: "Run", carry: Carry | None, *, finished: bool) -> Checkpoint:
    trees = {"weights": encode_value(run.weights), "training": encode_value(carry), "probes": run.probes}
    trees["step_metrics"] = run.epoch_log.step_metrics
    rows, best_epoch, was_stopped = run.epoch_log.rows, run.epoch_log.best_epoch, run.epoch_log.was_stopped
    metadata = {"finished": finished, "history": rows, "best_epoch": best_epoch, "stopped": was_stopped}
    metadata |= {key: getattr(run, key) for key in RUN_KEYS}
    arrays = schema.flatten_tree(trees) | {"training_hashes": run.training_hashes} | encode_evaluations(run)
    return Checkpoint(arrays, metadata)


def encode_evaluations(run: "Run", prefix: str = "") -> Arrays:
    """Return the arrays of the run's evaluations, under keys such as `test.losses`."""
    evaluations = filter(None, (run.validation, run.test))
    return {f"{prefix}{each.split}.{key}": getattr(each, key) for each in evaluations for key in EVALUATION_KEYS}
