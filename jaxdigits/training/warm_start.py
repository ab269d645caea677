"""Warm starts: initializing a model from the weights of another run."""

from flax import traverse_util

from jaxdigits.core.learner import Learner
from jaxdigits.core.train_state import Weights
from jaxdigits.data.naming_conventions import normalize_column_name
from jaxdigits.errors import UserError, log
from jaxdigits.models.protocol import find_output_layer, infer_variable_shapes
from jaxdigits.preprocessing.normalization import Scaling
from jaxdigits.runs.run import Run

_MAX_TARGET_DRIFT = 3  # in standard deviations of the source run's target


def require_same_architecture(source_run: Run, learner: Learner) -> None:
    """Raise `UserError` unless the variables have the same shapes, except in an output layer for other classes."""
    old, new = map(traverse_util.flatten_dict, (source_run.weights.variables, infer_variable_shapes(learner.model)))
    output_layer = _find_new_output_layer(source_run, learner)
    for path in sorted(old.keys() | new.keys()):
        old_shape, new_shape = (each[path].shape if path in each else "absent" for each in (old, new))
        if old_shape != new_shape and path[:-1] != output_layer:
            change = f"{'.'.join(path)} was {old_shape}, now {new_shape}"
            raise UserError(f"`init` is a run of another model: {change}. Use that run's model and task.")


def transfer_weights(source_run: Run, initial: Weights, learner: Learner) -> Weights:
    """Return the weights of `source_run`. If the classes differ, the output layer is that of `initial`."""
    old, new = (traverse_util.flatten_dict(weights.variables) for weights in (source_run.weights, initial))
    if output_layer := _find_new_output_layer(source_run, learner):
        log.warning("The classes differ from those of `init`, so %s is initialized anew.", output_layer[-1])
    variables = traverse_util.unflatten_dict({path: (new if path[:-1] == output_layer else old)[path] for path in new})
    return Weights.from_variables(variables, _select_scaling(source_run, initial.scaling, learner))


def _select_scaling(source_run: Run, fitted: Scaling, learner: Learner) -> Scaling:
    """Return the scaling of `source_run`, which its weights expect, unless `scaling` or the target has changed."""
    recipe, inherited = learner.recipe, source_run.weights.scaling
    if recipe.is_explicit("scaling") and recipe.scaling != source_run.recipe.scaling:
        return fitted
    old_name = normalize_column_name(source_run.problem.inputs.target or "")
    new_name = normalize_column_name(learner.problem.inputs.target or "")
    is_same_target = old_name == new_name and source_run.classes == learner.classes
    # Arrays have no column names, and a column may have changed its unit.
    old, new = inherited.targets, fitted.targets
    is_same_mean = abs(new.shift - old.shift) < _MAX_TARGET_DRIFT * old.scale
    is_same_scale = 1 / _MAX_TARGET_DRIFT < new.scale / old.scale < _MAX_TARGET_DRIFT
    return inherited if is_same_target and is_same_mean and is_same_scale else inherited._replace(targets=new)


def _find_new_output_layer(source_run: Run, learner: Learner) -> tuple[str, ...]:
    """If the classes differ from those of `source_run`, return the path of the last layer with parameters."""
    path = () if source_run.classes == learner.classes else find_output_layer(learner.model)
    return path and ("params", *path)
