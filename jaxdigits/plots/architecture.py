"""A diagram of a model's layers as a sequence of cuboids. One data unit is the width of a layer's grid cell."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Polygon

from jaxdigits.models.summary_table import LayerRow, Summary
from jaxdigits.plots import style
from jaxdigits.utils.formatting import format_count, format_shape

MAX_COLUMNS, MAX_LAYERS = 7, 56
CUBOID_HEIGHT, CELL_HEIGHT = 1.05, 1.75
LAYER_COLORS = {"input": style.GRAY, "conv": style.BLUE, "pool": style.ORANGE, "dense": style.GREEN}


def network(summary: Summary) -> Figure:
    """Draw each layer's output as a cuboid: taller for a larger feature map or vector, thicker for more channels.

    Args:
        summary: The result of `jd.summary`. Of more than 55 rows, the middle ones are omitted.

    Returns:
        The figure.
    """
    layers: list[LayerRow | None] = [*style.truncate_middle(summary.rows, MAX_LAYERS - 1)]
    if omitted := len(summary.rows) - len(layers):
        layers.insert(len(layers) // 2, None)
    row_count = math.ceil(len(layers) / MAX_COLUMNS)
    column_count = math.ceil(len(layers) / row_count)
    unit_inches = style.FIGURE_WIDTH / MAX_COLUMNS

    alt_text = f"Diagram of the network: {', then '.join(layer.name for layer in layers if layer)}"
    figure = style.create_figure(alt_text, row_count * CELL_HEIGHT * unit_inches, (column_count + 0.3) * unit_inches)
    axes = figure.add_subplot(xlim=(-0.15, column_count + 0.15), ylim=(row_count * CELL_HEIGHT, 0))
    axes.set_axis_off()
    for index, layer in enumerate(layers):
        row, column = divmod(index, column_count)
        x, y = column + 0.5, row * CELL_HEIGHT + CUBOID_HEIGHT / 2
        if index:
            arrow = {"arrowstyle": "-|>", "color": style.GRAY, "linewidth": 0.8, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", (x - 0.39, y), (x - 0.61, y), arrowprops=arrow)
        if layer is None:
            axes.text(x, y, f"{omitted:,} more", ha="center", va="center", color=style.GRAY, size=style.SMALL_FONT)
            continue
        _draw_cuboid(axes, x, y, _compute_cuboid_size(layer, summary), _get_layer_color(layer))
        label = style.add_caption(axes, x, y + CUBOID_HEIGHT / 2, _wrap_name(layer.name))
        parameters = f"\n{format_count(layer.parameters, 'param')}" if layer.parameters else ""
        placement: dict[str, Any] = {"xycoords": label, "textcoords": "offset points", "ha": "center", "va": "top"}
        axes.annotate(format_shape(layer.shape) + parameters, (0.5, 0), (0, -2), color=style.GRAY, size=7, **placement)
    return figure


def _wrap_name(name: str, width: int = 13) -> str:
    """Wrap `name` to at most two lines, eliding the middle."""
    lines = textwrap.wrap(name, width)
    if len(lines) > 2:
        lines = [lines[0], f"…{name[1 - width :]}"]
    return "\n".join(map(style.escape_label, lines))


def _compute_cuboid_size(layer: LayerRow, summary: Summary) -> tuple[float, float, float]:
    """Return (thickness, height, depth), relative to the largest feature map or the longest vector of `summary`."""
    if len(layer.shape) != 3:
        max_size = max(math.prod(row.shape) for row in summary.rows if len(row.shape) != 3)
        return 0.09, 0.1 + 0.78 * (math.prod(layer.shape) / max_size) ** 0.4, 0.03
    *max_sides, max_channels = np.max([row.shape for row in summary.rows if len(row.shape) == 3], axis=0)
    height, width, channels = np.sqrt(np.divide(layer.shape, (max(max_sides), max(max_sides), max_channels)))
    return 0.42 * channels if layer.shape[2] > 3 else 0.03, 0.66 * height, 0.24 * width


def _get_layer_color(layer: LayerRow) -> str:
    matches = (color for kind, color in LAYER_COLORS.items() if kind in layer.name.lower())
    return next(matches, style.PINK if layer.parameters else style.SKY_BLUE)


def _draw_cuboid(axes: Axes, x: float, y: float, size: tuple[float, float, float], color: str) -> None:
    """Draw the front, top and right faces of a cuboid centered on (x, y)."""
    thickness, height, depth = size
    right, up, back = np.array([(thickness, 0), (0, -height), (depth, -depth)])
    corner = np.array([x, y]) - (right + up + back) / 2
    faces = [(corner, right, up, 0.15), (corner + up, right, back, 0.65), (corner + right, up, back, 0.42)]
    for origin, first_edge, second_edge, tint in faces:
        face_color = tuple(channel + (1 - channel) * tint for channel in to_rgb(color))
        vertices = [origin, origin + first_edge, origin + first_edge + second_edge, origin + second_edge]
        axes.add_patch(Polygon(vertices, facecolor=face_color, edgecolor=color, linewidth=0.6, joinstyle="round"))
