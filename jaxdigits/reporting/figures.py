"""`figures` and `report`: the plots that apply to a run or a study, and the HTML page that contains them."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxdigits import plots, prng
from jaxdigits.core.data_spec import Examples
from jaxdigits.core.prepare_data import PreparedSplits, prepare_splits
from jaxdigits.data import Classes, DataSource, load_labeled_data
from jaxdigits.data.chunking import take_rows
from jaxdigits.errors import UserError, log
from jaxdigits.evaluation.overwriting import require_replaceable, resolve_output_path
from jaxdigits.inference.api import layer_outputs, predict
from jaxdigits.recipes.custom_objects import MissingCode
from jaxdigits.reporting.model_summary import summary
from jaxdigits.runs.manifest import identify_examples
from jaxdigits.runs.run import Run
from jaxdigits.studies.study import Study
from jaxdigits.utils.filesystem import PathLike, write_atomically

if TYPE_CHECKING:  # Matplotlib is slow to import, so it is imported on first use
    from matplotlib.figure import Figure

_MAX_POINTS = 2000


def report(run: Run | Study, data: DataSource | None = None, *, out: PathLike | None = None) -> Path:
    """Write a self-contained HTML page with the metrics, layers, figures and recipe of a run or a study.

    Args:
        run: The run or study.
        data: The training data, as for `figures`.
        out: The file to write, a local path or a `gs://` URL. Defaults to `report.html` in the run's directory.

    Returns:
        The path of the page.

    Raises:
        UserError: If `out` is None and the run has no directory, if the file cannot be written or exists and is
            not a report, or if `data` is not the training data.
    """
    from jaxdigits.reporting.html import PAGE_PREFIX, render_page

    path = resolve_output_path(out, run.path, "report.html")
    require_replaceable(path, "jaxdigits report", lambda prefix: prefix.startswith(PAGE_PREFIX))
    page = render_page(run, summary(run), figures(run, data))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
    return path


def figures(run: Run | Study, data: DataSource | None = None) -> "dict[str, Figure]":
    """Create every figure that applies to a run or a study.

    Args:
        run: The run or study.
        data: The training data, for figures that show examples. Defaults to the source that the run recorded. If
            that is unavailable, those figures are omitted with a warning.

    Returns:
        Matplotlib figures by title.

    Raises:
        UserError: If `data` is given, and cannot be read or is not the training data.
    """
    if isinstance(run, Study):
        result = {"Members": run.plot()} if run.scores else {}
        result["Training curves (first member)"] = plots.curves(run.runs[0].history, run.runs[0].best_epoch)
    else:
        result = {"Training curves": plots.curves(run.history, run.best_epoch)} if run.epoch_log.rows else {}
    if run.classes and (evaluation := run.test or run.validation):
        result[f"Confusion matrix ({evaluation.split})"] = plots.confusion(evaluation)
    if prepared := _load_training_data(run, data):
        result |= _plot_image_data(run, prepared) if prepared.train.x.ndim == 4 else _plot_tabular_data(run, prepared)
        if run.classes:
            splits = {name: getattr(prepared, name) for name in ("train", "validation", "test")}
            counts = {name: _count_classes(run.classes, examples) for name, examples in splits.items() if examples}
            result["Class counts"] = plots.class_counts(counts)
    return result | {"Network": plots.network(summary(run))}


def _load_training_data(run: Run | Study, data: DataSource | None) -> PreparedSplits | None:
    """Load `data`, else the run's recorded source. If only the recorded source fails, warn and return None."""
    source = run.data["source"] if data is None else data
    try:
        if source is None:
            raise UserError("The run has no recorded data source.")
        dataset = load_labeled_data(source, run.problem.inputs.target, run.data["keys"])
        prepared = prepare_splits(run.recipe, dataset, run.problem)
        if identify_examples(prepared.train) != run.data["splits"]["train"]:
            raise UserError("The data does not match the run's training set.")
    except UserError as error:
        if data is not None:
            raise
        log.warning("%s For figures that show examples, pass the training data as `data` (--data).", error)
        return None
    return prepared


def _sample_examples(examples: Examples, count: int) -> tuple[np.ndarray, np.ndarray]:
    indices = np.random.default_rng(0).permutation(examples.indices)[:count]
    return examples.x[indices], examples.y[indices]


def _count_classes(classes: Classes, examples: Examples) -> dict[int | str, int]:
    return dict(zip(classes, np.bincount(examples.y[examples.indices], minlength=len(classes)).tolist(), strict=True))


def _plot_image_data(run: Run | Study, prepared: PreparedSplits) -> "dict[str, Figure]":
    result = {}
    for evaluation, examples in ((run.test, prepared.test), (run.validation, prepared.validation)):
        # The fingerprints differ if `fit` was given a `test` set in place of the data's own test split.
        if evaluation and examples and identify_examples(examples) == run.data["splits"][evaluation.split]:
            x = examples.x if len(examples.indices) == len(examples.x) else take_rows(examples.x, examples.indices)
            result[f"Worst mistakes ({evaluation.split})"] = plots.mistakes(x, evaluation)
            break
    images, targets = _sample_examples(prepared.train, 32)
    result["Training images"] = plots.samples(images, [run.classes[i] for i in targets] if run.classes else targets)
    augment = run.recipe.augment.per_image
    if isinstance(augment.custom, MissingCode):
        augment = replace(augment, custom=None)
    if augment:
        originals, variant_count = images[:4], 7
        seeds = prng.fold_in(np.uint32(run.recipe.seed), np.arange(len(originals) * variant_count))
        augmented = jax.jit(augment.__call__)(originals.repeat(variant_count, axis=0), seeds)
        clipped = np.clip(augmented, images.min(), images.max()).astype(images.dtype)
        variants = clipped.reshape(-1, variant_count, *images.shape[1:])
        result["Augmentation"] = plots.augmented(originals, variants)
    outputs = {name: values[0] for name, values in layer_outputs(run, images[:1]).items() if values.ndim in (2, 4)}
    return result | {"Each layer's output": plots.activations({"Input": images[0], **outputs})}


def _plot_tabular_data(run: Run | Study, prepared: PreparedSplits) -> "dict[str, Figure]":
    from jaxdigits.plots.predictions import MAX_DISTINCT_CLASSES

    x, y = _sample_examples(prepared.test or prepared.validation or prepared.train, _MAX_POINTS)
    if run.classes is None:
        return {"Regression fit": plots.regression_fit(lambda x: predict(run, x).outputs, x, y)}
    if x.shape[1] == 2 and len(run.classes) <= MAX_DISTINCT_CLASSES:
        return {"Decision boundary": plots.decision_boundary(lambda x: predict(run, x).outputs, x, y, run.classes)}
    return {}
