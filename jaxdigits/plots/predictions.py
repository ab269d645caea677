"""Plots of a model's predictions over its data. The model is any function of raw inputs."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure

from jaxdigits.errors import UserError
from jaxdigits.plots import style

PredictFn = Callable[[np.ndarray], np.ndarray]

GRID_RESOLUTION = 240
MAX_POINTS = 3000
MARKERS = "os^Dv"  # 5 markers and 6 colors are coprime, so cycling both gives 30 distinct styles
MAX_DISTINCT_CLASSES = len(MARKERS) * len(style.PALETTE)


def decision_boundary(
    predict_probabilities: PredictFn, points: np.ndarray, targets: np.ndarray, classes: Sequence[int | str]
) -> Figure:
    """Plot a classifier's decision regions under a scatter plot of the data. Opacity shows confidence.

    Args:
        predict_probabilities: Maps (M, 2) points to (M, K) probabilities.
        points: (N, 2) features. At most 3,000 are plotted.
        targets: (N,) class indices.
        classes: The K class names.

    Returns:
        The figure.

    Raises:
        UserError: If `points` is empty or not (N, 2), or `targets` has another length.
    """
    if np.shape(points)[1:] != (2,):
        raise UserError(f"points must have two features, shape (N, 2), got {np.shape(points)}.")
    indices = _subsample_indices(points, targets)
    points, targets = np.asarray(points, dtype=np.float32), np.asarray(targets)
    xs, ys = (_make_padded_range(feature, margin=0.08) for feature in points.T)
    grid = np.stack(np.meshgrid(xs, ys), axis=-1)
    probabilities = np.asarray(predict_probabilities(grid.reshape(-1, 2))).reshape(len(ys), len(xs), len(classes))
    predicted, confidence = probabilities.argmax(axis=-1), probabilities.max(axis=-1)

    figure = style.create_figure(f"The decision regions of {len(classes):,} classes, under the data", 5.4)
    axes = style.style_axes(figure.subplots(), "First feature", "Second feature", grid=False)
    colors = np.resize(to_rgba_array(style.PALETTE), (len(classes), 4))
    regions = colors[predicted]
    regions[..., 3] = np.clip(0.3 * np.nan_to_num(confidence) ** 2, 0.04, 0.3)
    axes.imshow(regions, origin="lower", extent=(xs[0], xs[-1], ys[0], ys[-1]), aspect="auto")
    second_highest = np.partition(probabilities, -2, axis=-1)[..., -2]
    for class_index in np.unique(predicted)[1:]:  # the other classes' contours cover the first one's boundary
        margin = probabilities[..., class_index] - np.where(predicted == class_index, second_highest, confidence)
        axes.contour(xs, ys, margin, levels=[0], colors=style.GRAY, linewidths=0.8)

    for class_index in np.unique(targets[indices]):
        x, y = points[indices][targets[indices] == class_index].T
        options = {"color": colors[class_index], "marker": MARKERS[class_index % len(MARKERS)], "edgecolors": "white"}
        # The leading space keeps a label that starts with an underscore in the legend.
        axes.scatter(x, y, s=20, linewidths=0.4, label=f" {style.escape_label(classes[class_index], 14)}", **options)
    if len(classes) <= MAX_DISTINCT_CLASSES:
        style.add_legend(axes, column_count=5)
    return figure


def regression_fit(predict: PredictFn, x: np.ndarray, y: np.ndarray) -> Figure:
    """Plot the fitted curve, extrapolated past the data. With several features, plot predictions against targets.

    Args:
        predict: Maps M examples, shaped like those of `x`, to (M,) values.
        x: (N,) or (N, D) features. At most 3,000 examples are plotted.
        y: (N,) targets.

    Returns:
        The figure.

    Raises:
        UserError: If `x` is empty, or `y` has another length.
    """
    indices = _subsample_indices(x, y)
    x, y = np.asarray(x), np.ravel(y)
    if x[0].size == 1:
        figure = style.create_figure("The fitted curve over the data and beyond it", 3.8)
        axes = style.style_axes(figure.subplots(), "Feature", "Target")
        _scatter_data(axes, x[indices].ravel(), y[indices])
        grid = _make_padded_range(x, margin=0.5)
        axes.plot(grid, np.ravel(predict(grid.reshape(-1, *x.shape[1:]))), color=style.RED, linewidth=2, label="model")
        axes.axvspan(grid[0], x.min(), color=style.GRAY, alpha=0.1, linewidth=0, label="outside the data")
        axes.axvspan(x.max(), grid[-1], color=style.GRAY, alpha=0.1, linewidth=0)
        axes.margins(x=0)
    else:
        figure = style.create_figure("Predicted against true values", 5.2, 5.2)
        axes = style.style_axes(figure.subplots(), "True value", "Predicted value")
        _scatter_data(axes, y[indices], np.ravel(predict(x[indices])))
        axes.axline((y[0], y[0]), slope=1, color=style.RED, linewidth=1.5, label="perfect prediction")
        axes.set_aspect("equal", adjustable="datalim")
    style.add_legend(axes)
    return figure


def _scatter_data(axes: Axes, x: np.ndarray, y: np.ndarray) -> None:
    axes.scatter(x, y, s=12, color=style.BLUE, alpha=0.3 if len(x) > 500 else 0.7, linewidths=0, label="data")


def _subsample_indices(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the sorted indices of a seeded random sample of at most `MAX_POINTS` examples."""
    if len(inputs) != len(targets) or not len(inputs):
        raise UserError(f"Inputs and targets must have one nonzero length, got {len(inputs):,} and {len(targets):,}.")
    return np.sort(np.random.default_rng(0).permutation(len(inputs))[:MAX_POINTS])


def _make_padded_range(values: np.ndarray, margin: float) -> np.ndarray:
    """Return evenly spaced points over the range of `values`, extended at each end by the fraction `margin`."""
    low, high = float(values.min()), float(values.max())
    padding = margin * (high - low or 1)
    return np.linspace(low - padding, high + padding, GRID_RESOLUTION, dtype=np.float32)
