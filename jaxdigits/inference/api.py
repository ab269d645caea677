"""`evaluate`, `predict` and `layer_outputs`."""

from collections.abc import Callable, Iterable
from functools import partial

import jax
import numpy as np

from jaxdigits.core.compiled_steps import EvalOutputs
from jaxdigits.core.data_spec import DataSpec, Examples, encode_inputs, get_labels
from jaxdigits.core.frozen_backbone import Head, extract_backbone_weights
from jaxdigits.core.learner import Learner
from jaxdigits.core.memory import translate_oom_errors
from jaxdigits.core.probes import require_same_model
from jaxdigits.data import Dataset, DataSource, Split, hash_examples, load_labeled_data
from jaxdigits.distributed.devices import choose_mesh, get_devices
from jaxdigits.distributed.sharding import copy_to_host, put_on_mesh
from jaxdigits.errors import UserError, log, make_unknown_name_error
from jaxdigits.evaluation.metrics import Evaluation, make_evaluation
from jaxdigits.evaluation.predictions import Predictions
from jaxdigits.inference.batch_evaluator import BatchEvaluator
from jaxdigits.inference.feature_cache import FeatureExtractor
from jaxdigits.inference.tta import generate_tta_examples
from jaxdigits.models.protocol import infer_layer_shapes
from jaxdigits.runs.run import Ensemble, Run, get_runs

_SPLIT_PREFERENCE = ("test", "validation", "all", "train")


def evaluate(
    run: Run | Ensemble,
    data: DataSource,
    *,
    split: str | None = None,
    handwriting: bool = False,
    tta: int | None = None,
    batch_size: int | None = None,
    platform: str | None = None,
) -> Evaluation:
    """Evaluate a model on labeled data.

    Args:
        run: A run, or a study, whose runs are ensembled.
        data: Anything that `load_data` takes.
        split: The split to use. Defaults to the labeled test split, else the validation split, else all examples.
        handwriting: Whether each image is a scan or photo of one written character, to be cropped and normalized like
            the training images. A blank page counts as an error.
        tta: The number of augmented copies of each image whose predictions are averaged with the original's.
            Defaults to the recipe's `tta`.
        batch_size: The evaluation batch size. Defaults to a multiple of the recipe's.
        platform: "cpu", "gpu" or "tpu". Defaults to JAX's default backend.

    Returns:
        The metrics, with the split's name and the number of its examples that were in the training set.

    Raises:
        UserError: The data has no labels or does not match the model's input format, or the model's code has changed.
    """
    spec = run.problem
    name, selected = select_split(load_labeled_data(data, spec.inputs.target), split, labeled=True)
    y = spec.build_task(run.recipe).encode_targets(get_labels(selected, spec.inputs), selected.source)
    apply = partial(compute_outputs, run, tta=tta, batch_size=batch_size, platform=platform)
    return build_evaluation(run, name, *_apply_to_split(apply, spec, selected, y, handwriting))


def predict(
    run: Run | Ensemble,
    data: DataSource,
    *,
    split: str | None = None,
    handwriting: bool = False,
    tta: int | None = None,
    batch_size: int | None = None,
    platform: str | None = None,
) -> Predictions:
    """Predict the examples of `data`, which needs no labels.

    Args:
        run: A run, or a study, whose runs are ensembled.
        data: Anything that `load_data` takes.
        split: The split to use. Defaults to the test split, else the validation split, else all examples.
        handwriting: As for `evaluate`. A blank page gets the label "blank".
        tta: As for `evaluate`.
        batch_size: As for `evaluate`.
        platform: As for `evaluate`.

    Returns:
        One prediction for each example, in input order.

    Raises:
        UserError: The data does not match the model's input format, or the model's code has changed.
    """
    selected = _load_unlabeled_split(run, data, split)
    y = np.zeros(len(selected), run.problem.build_task(run.recipe).target_dtype)
    apply = partial(compute_outputs, run, tta=tta, batch_size=batch_size, platform=platform)
    _, outputs = _apply_to_split(apply, run.problem, selected, y, handwriting)
    return Predictions(outputs.predictions, run.classes, selected.ids)


def layer_outputs(run: Run | Ensemble, data: DataSource) -> dict[str, np.ndarray]:
    """Compute each layer's activations for a few examples, in one batch.

    Args:
        run: A run, or a study, whose first run is used.
        data: Anything that `load_data` takes.

    Returns:
        (N, H, W, C) or (N, F) arrays by layer name, in execution order.
    """
    run = get_runs(run)[0]
    x = np.asarray(encode_inputs(_load_unlabeled_split(run, data), run.problem.inputs))
    model = _build_learner(run, get_devices()[0].platform).model
    compute = jax.jit(lambda variables, scaling, x: model.compute_layer_outputs(variables, scaling.transform(x)))
    outputs = copy_to_host(compute(run.weights.variables, run.weights.scaling.inputs, x))
    return {name: outputs[name] for name in infer_layer_shapes(model)}  # JAX sorted the keys


def select_split(data: Dataset, name: str | None = None, *, labeled: bool = False) -> tuple[str, Split]:
    if name is not None and name not in data.splits:
        raise make_unknown_name_error("split", name, data.splits)
    candidates = [name] if name else [name for name in _SPLIT_PREFERENCE if name in data.splits]
    name = next((name for name in candidates if not labeled or data.splits[name].y is not None), candidates[0])
    return name, data.splits[name]


def build_evaluation(run: Run | Ensemble, split: str, examples: Examples, outputs: EvalOutputs) -> Evaluation:
    targets, losses = examples.y[examples.indices], outputs.metrics["loss"]
    seen = np.isin(hash_examples(examples.x)[examples.indices], run.training_hashes)
    return make_evaluation(outputs.predictions, targets, losses, classes=run.classes, split=split, seen=seen)


def compute_outputs(
    run: Run | Ensemble,
    examples: Examples,
    tta: int | None = 0,
    batch_size: int | None = None,
    platform: str | None = None,
) -> EvalOutputs:
    """Return the predictions, averaged over the runs and the augmented copies, and their losses."""
    runs, copies = get_runs(run), generate_tta_examples(examples, run.recipe, tta)
    outputs = (_apply_run(member, copy, batch_size, platform) for copy in copies for member in runs)
    return average_outputs(outputs, runs[0], examples.y[examples.indices])


def average_outputs(outputs: Iterable[EvalOutputs], run: Run, targets: np.ndarray) -> EvalOutputs:
    """Return the mean prediction and its loss, which in a regression is on the target scale of `run`."""
    total, losses = np.zeros((), np.float64), []
    for each in outputs:
        total = total + each.predictions
        losses.append(each.metrics["loss"])
    if len(losses) == 1:
        return each
    mean, task = (total / len(losses)).astype(np.float32), run.problem.build_task(run.recipe)
    mean_losses = task.compute_ensemble_losses(np.stack(losses), mean, targets, run.weights.scaling.targets)
    return EvalOutputs(mean, {"loss": mean_losses})


def _load_unlabeled_split(run: Run | Ensemble, data: DataSource, name: str | None = None) -> Split:
    """Named columns are selected by name. Among unnamed ones, the target must be identified to be excluded."""
    inputs = run.problem.inputs
    selected_name, split = select_split(load_labeled_data(data, None if inputs.columns else inputs.target), name)
    if name is None and selected_name not in ("test", "all"):
        log.warning("The data has no test split, so this predicts its %s split. Set `split` to choose.", selected_name)
    return split


def _apply_to_split(
    apply: Callable[[Examples], EvalOutputs], spec: DataSpec, split: Split, y: np.ndarray, handwriting: bool
) -> tuple[Examples, EvalOutputs]:
    if not handwriting:
        examples = Examples(encode_inputs(split, spec.inputs), y, np.arange(len(y)))
        return examples, apply(examples)
    from jaxdigits.handwriting.pipeline import read_handwriting  # SciPy's image functions are slow to import

    if spec.classes is None:
        raise UserError("handwriting (--handwriting) needs a classifier, but this model is a regression. Remove it.")
    x, is_blank = read_handwriting(split, spec.inputs)
    examples = Examples(x, y, np.arange(len(y)))
    probabilities, metrics = apply(examples)
    losses = np.where(is_blank, np.log(len(spec.classes)), metrics["loss"])  # that of a uniform prediction
    return examples, EvalOutputs(np.where(is_blank[:, None], np.nan, probabilities), {"loss": losses})


def _build_learner(run: Run, platform: str) -> Learner:
    learner = Learner(run.recipe, run.problem, platform=platform)
    require_same_model(learner, run.weights, run.probes, "this run")
    return learner


def _apply_run(run: Run, examples: Examples, batch_size: int | None, platform: str | None) -> EvalOutputs:
    devices = get_devices(platform)
    learner, weights = _build_learner(run, devices[0].platform), run.weights
    mesh = choose_mesh(devices, run.recipe.batch_size, learner.model, training=False)
    if run.recipe.has_frozen_backbone:
        with translate_oom_errors(batch_size or run.recipe.batch_size):
            extractor = FeatureExtractor(learner, extract_backbone_weights(learner, weights), mesh, batch_size)
            (examples,) = extractor([examples])
        head = Head(learner)
        learner, weights = head.learner, head.extract_weights(weights)
    evaluator = BatchEvaluator(learner, mesh, weights, examples, batch_size)
    with translate_oom_errors(evaluator.batch_size):
        outputs = evaluator(put_on_mesh(weights, mesh))
    if not np.isfinite(outputs.predictions).all():
        index = np.argwhere(~np.isfinite(outputs.predictions))[0, 0]
        raise UserError(f"The prediction for row {index + 1} is not a number. Check that row for extreme values.")
    return outputs
