"""A dot plot of scores with their means and confidence intervals."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jaxdigits.plots import style

MAX_ROWS = 30


def spread(
    scores: Mapping[str, Sequence[float]], intervals: Mapping[str, tuple[float, float] | None], title: str
) -> Figure:
    """Plot groups of scores, one row per group, with each group's mean and confidence interval.

    Args:
        scores: The scores by group name. The first 30 groups are plotted.
        intervals: The (low, high) 95% confidence interval by group name. It may be None or missing.
        title: The label of the x axis. If it ends in "accuracy", the ticks are percentages.

    Returns:
        The figure.
    """
    names = list(scores)[:MAX_ROWS]
    figure = style.create_figure(f"Dot plot: {title} of each member", 1.3 + 0.35 * len(names))
    axes = style.style_axes(figure.subplots(), title)
    if len(scores) > MAX_ROWS:
        style.set_subtitle(axes, f"The first {MAX_ROWS} of {len(scores):,}")
    for row, name in enumerate(names):
        values = scores[name]
        y = row + np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]  # offsets keep equal scores visible
        axes.plot(values, y, "o", color=style.BLUE, alpha=0.7, markersize=4, label=None if row else "member")
        axes.plot(np.mean(values), row, "|", color=style.DARK_GRAY, markersize=14, label=None if row else "mean")
        if interval := intervals.get(name):
            label = None if row else "95% interval"
            axes.plot(interval, (row, row), color=style.ORANGE, linewidth=3, zorder=1.5, label=label)
    axes.set_yticks(range(len(names)), [style.escape_label(name, 48) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    if title.endswith("accuracy"):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    style.add_legend(axes)
    return figure
