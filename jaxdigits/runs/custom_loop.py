"""`make_run`: the state of a custom training loop as a `Run`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdigits.checkpoint.schema import flatten_tree
from jaxdigits.core.learner import Learner
from jaxdigits.core.prepare_data import prepare_splits
from jaxdigits.core.probes import compile_probes
from jaxdigits.core.train_state import State, Weights
from jaxdigits.data import Dataset, DataSource, hash_examples, load_labeled_data
from jaxdigits.distributed.sharding import copy_to_host, make_mesh
from jaxdigits.errors import UserError
from jaxdigits.models.protocol import infer_variable_shapes
from jaxdigits.recipes.overrides import diff_configs
from jaxdigits.runs.manifest import build_data_record, describe_environment
from jaxdigits.runs.run import Run


def make_run(learner: Learner, state: State, data: DataSource | None = None) -> Run:
    """Turn the state of a custom training loop into a run, which predicts, evaluates, saves and exports.

    Args:
        learner: The learner that produced `state`.
        state: The state of one model. After `pmap` or `vmap`, select one with `jax.tree.map(lambda a: a[0], state)`.
        data: The training data. With it, `evaluate` counts every example of its training split as
            `seen_in_training`, and `report` can show examples.

    Returns:
        A run with a copy of `state.weights`, and with no history and no evaluations.

    Raises:
        UserError: `state` is not a state of `learner`, or its weights are not finite.
    """
    if not (isinstance(learner, Learner) and isinstance(state, State)):
        raise UserError(
            f"make_run expects a Learner and a State, got {type(learner).__name__}, {type(state).__name__}."
        )
    if shape := np.shape(state.step):
        hint = "Select one with jax.tree.map(lambda a: a[0], state)."
        raise UserError(f"`state` has the leading axes {shape}, as from pmap or vmap. {hint}")
    weights = copy_to_host(state.weights)
    _validate_weights(weights, learner)
    hashes, data_record = np.zeros(0, np.uint64), {**Dataset.origin, "splits": {"train": None}}
    if data is not None:
        dataset = load_labeled_data(data, learner.problem.inputs.target)
        prepared = prepare_splits(learner.recipe, dataset, learner.problem)
        hashes, data_record = np.unique(hash_examples(prepared.train.x)), build_data_record(prepared, dataset)
    environment = describe_environment(learner, make_mesh([*jnp.asarray(state.step).devices()]))
    probes = compile_probes(learner, weights, training=False)(weights)
    return Run(
        learner.recipe, learner.problem, weights, hashes, data_record, environment, steps=int(state.step), probes=probes
    )


def _validate_weights(weights: Weights, learner: Learner) -> None:
    """Reject weights that `load` would reject, or that cannot predict."""
    expected, actual = (
        {jax.tree_util.keystr(path): f"{leaf.dtype} {leaf.shape}" for path, leaf in jax.tree.leaves_with_path(each)}
        for each in (infer_variable_shapes(learner.model), weights.variables)
    )
    for name, expected_type, actual_type in diff_configs(expected, actual):
        raise UserError(f"`state` is not of this learner's model: {name} is {actual_type}, expected {expected_type}.")
    for name, array in flatten_tree(weights.params).items():
        if not np.isfinite(array).all():
            raise UserError(f"Training diverged: the parameter {name} of `state` is NaN or infinite.")
