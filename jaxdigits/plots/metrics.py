"""Plots of class counts, training curves, the confusion matrix and the learning rate search."""

from collections import Counter
from collections.abc import Hashable, Mapping
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter

from jaxdigits.errors import UserError
from jaxdigits.evaluation.metrics import Evaluation
from jaxdigits.plots import style
from jaxdigits.utils.formatting import format_count

if TYPE_CHECKING:
    import pandas as pd

MAX_CLASSES = 26


def class_counts[Label: Hashable](counts: Mapping[str, Mapping[Label, int]]) -> Figure:
    """Plot the number of examples of each class as grouped bars.

    Args:
        counts: `{split: {label: count}}`. Of more than 26 classes, the 13 largest and 13 smallest are plotted.

    Returns:
        The figure.

    Raises:
        UserError: If `counts` has no classes.
    """
    totals: Counter[Label] = Counter()
    for split_counts in counts.values():
        totals.update(split_counts)
    if not totals:
        raise UserError("counts has no classes. Expected {split: {label: count}}.")

    figure = style.create_figure(f"Bar chart of the examples in each of {len(totals):,} classes", 3.2)
    axes = style.style_axes(figure.subplots(), "Class", "Examples")
    labels = list(totals)
    if len(labels) > MAX_CLASSES:
        labels = style.truncate_middle([label for label, _ in totals.most_common()], MAX_CLASSES)
        style.set_subtitle(axes, f"The {len(labels) // 2} largest and smallest of {len(totals):,} classes")
        axes.axvline(len(labels) / 2 - 0.5, color=style.GRAY, linestyle=":", linewidth=1)

    width = 0.8 / len(counts)
    for index, (split, color) in enumerate(zip(counts, cycle(style.PALETTE))):
        x = np.arange(len(labels)) - 0.4 + (index + 0.5) * width
        heights = [counts[split].get(label, 0) for label in labels]
        axes.bar(x, heights, width, color=color, label=style.escape_label(split))
    style.set_x_tick_labels(axes, [style.escape_label(label) for label in labels])
    axes.yaxis.set(major_locator=MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]), major_formatter="{x:,.0f}")
    axes.xaxis.grid(False)
    style.add_legend(axes)
    return figure


def curves(history: "pd.DataFrame", best_epoch: float | None = None) -> Figure:
    """Plot the training and validation loss and accuracy (or MAE) by epoch, and the learning rate if it varies.

    Args:
        history: A run's `history`, with one row per epoch.
        best_epoch: The epoch to mark with a vertical line, or None.

    Returns:
        The figure.

    Raises:
        UserError: If `history` is empty.
    """
    if history.empty:
        raise UserError("history is empty. Train for at least one epoch.")
    titles = {"loss": "Loss", "own_loss": "Own loss", "accuracy": "Accuracy", "mae": "MAE"}
    panels = {column: title for column, title in titles.items() if column in history}
    if "learning_rate" in history and history["learning_rate"].nunique() > 1:
        panels["learning_rate"] = "Learning rate"
    heights = [1.1 if column == "learning_rate" else 2.0 for column in panels]
    figure = style.create_figure(f"Line charts by epoch: {', '.join(panels.values())}", sum(heights) + 0.6)
    subplots = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]

    for axes, (column, title) in zip(subplots, panels.items(), strict=True):
        style.style_axes(axes, "Epoch" if axes is subplots[-1] else "", title)
        series = [(column, "training", style.BLUE, "o"), (f"validation_{column}", "validation", style.ORANGE, "s")]
        for name, label, color, marker in series:
            if name in history and len(points := history[["epoch", name]].astype(float).dropna()):
                markers = {"marker": marker, "markersize": 4} if len(points) <= 40 else {}
                axes.plot(points["epoch"], points[name], color=color, label=label, **markers)
        if best_epoch is not None:
            axes.axvline(best_epoch, color=style.GRAY, linestyle=":", label=f"best epoch ({best_epoch:g})")
        if column == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        elif column != "learning_rate" and 0 < 30 * axes.dataLim.ymin < axes.dataLim.ymax:
            axes.set_yscale("log")  # on a linear scale, the first epoch would dominate the range
            locator = LogLocator(subs=(1, 3) if axes.dataLim.ymax < 1e3 * axes.dataLim.ymin else (1,))
            axes.yaxis.set(major_locator=locator, minor_locator=NullLocator(), major_formatter="{x:g}")

    subplots[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    figure.align_ylabels()
    style.add_legend(subplots[0])
    return figure


def confusion(evaluation: Evaluation) -> Figure:
    """Plot the confusion matrix, with true classes as rows and predicted classes as columns.

    Args:
        evaluation: A classifier's evaluation. Of more than 26 classes, those with the most errors are plotted.

    Returns:
        The figure.

    Raises:
        UserError: If `evaluation` is of a regression.
    """
    classes = evaluation.class_names()
    is_error = evaluation.predicted != evaluation.targets
    error_classes = np.append(evaluation.targets[is_error], evaluation.predicted[is_error])
    error_counts = np.bincount(error_classes[error_classes >= 0], minlength=len(classes))  # -1 is a blank page
    indices = np.sort(np.argsort(-error_counts, kind="stable")[:MAX_CLASSES])
    counts = evaluation.confusion_among(indices)
    names = [style.escape_label(classes[index]) for index in indices]

    # Off-diagonal cells have a separate color scale. On the diagonal's scale, a good model's errors would be invisible.
    is_diagonal = np.eye(len(indices), dtype=bool)
    recall = counts / np.maximum(evaluation.support[indices, None], 1)
    opacity = np.where(is_diagonal, recall, 0.8 * counts / counts[~is_diagonal].max(initial=1))
    colors = np.where(is_diagonal[..., None], to_rgba(style.BLUE), to_rgba(style.ORANGE))
    colors[..., 3] = np.maximum(opacity, 0.04)

    figure_size = min(style.FIGURE_WIDTH, 2.4 + 0.3 * len(indices) + 0.06 * max(map(len, names)))
    summary = f"{format_count(int(is_error.sum()), 'error')} in {format_count(evaluation.examples, 'example')}"
    summary += f", {evaluation.blank:,} blank" if evaluation.blank else ""
    figure = style.create_figure(f"Confusion matrix: {summary}", figure_size, figure_size)
    axes = style.style_axes(figure.subplots(), "Predicted class", "True class", grid=False)
    subset_note = f". These are the {len(indices)} most confused of {len(classes):,} classes"
    style.set_subtitle(axes, summary + subset_note if len(indices) < len(classes) else summary)
    edges = np.arange(len(indices) + 1) - 0.5
    axes.pcolormesh(edges, edges, colors, edgecolors="white", linewidth=1)
    axes.invert_yaxis()
    font_size = min(style.NORMAL_FONT, 75 * figure_size / len(indices) / max(3, len(str(counts.max()))))
    for row, column in np.argwhere(counts).tolist():
        color = "white" if row == column and opacity[row, column] > 0.7 else style.DARK_GRAY
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", size=font_size, color=color)
    style.set_x_tick_labels(axes, names)
    axes.set_yticks(range(len(names)), names)
    return figure


def rate_search(rates: np.ndarray, losses: np.ndarray, suggestion: float) -> Figure:
    """Plot the training loss against the learning rate, on a logarithmic x axis.

    Args:
        rates: (S,) the learning rate of each step.
        losses: (S,) the loss of each step.
        suggestion: The learning rate to mark with a vertical line.

    Returns:
        The figure.
    """
    figure = style.create_figure("Line chart of the loss by learning rate", 3.2)
    axes = style.style_axes(figure.subplots(), "Learning rate", "Loss")
    axes.semilogx(rates, losses, color=style.BLUE)
    axes.axvline(suggestion, color=style.GRAY, linestyle=":", label=f"suggestion ({suggestion:g})")
    style.add_legend(axes)
    return figure
