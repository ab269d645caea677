"""Colors, fonts and layout helpers shared by all plots. Figure sizes are in inches, and font sizes in points."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from jaxdigits.errors import escape_control_characters

FIGURE_WIDTH = 7.0
SMALL_FONT, NORMAL_FONT = 8.5, 10.0

DARK_GRAY, GRAY, LIGHT_GRAY = "#1f2933", "#5f6b7a", "#e1e5ea"
# The Okabe-Ito palette, which is colorblind-safe.
PALETTE = BLUE, ORANGE, GREEN, PINK, SKY_BLUE, RED = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"


class NotebookFigure(Figure):
    """A figure that displays in a notebook without being registered with pyplot."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return render_png(self), {"width": get_display_width(self)}


def create_figure(alt_text: str, height: float, width: float = FIGURE_WIDTH) -> Figure:
    """Create an empty figure whose label is `alt_text`."""
    figure = NotebookFigure(figsize=(width, height), layout=ConstrainedLayoutEngine(h_pad=0.08), facecolor="white")
    figure.set_label(alt_text)
    return figure


def render_png(figure: Figure) -> bytes:
    """Render `figure` at twice its display width, for high-DPI screens."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=200, metadata={"Software": None})
    return buffer.getvalue()


def get_display_width(figure: Figure) -> int:
    """Return the width of `figure` in CSS pixels."""
    return round(100 * figure.get_figwidth())


def style_axes(axes: Axes, x_label: str = "", y_label: str = "", grid: bool = True) -> Axes:
    """Set the axis labels, hide the spines and tick marks, and return `axes`."""
    axes.set_xlabel(x_label, color=DARK_GRAY, size=NORMAL_FONT)
    axes.set_ylabel(y_label, color=DARK_GRAY, size=NORMAL_FONT)
    axes.tick_params(which="both", length=0, pad=5, labelsize=SMALL_FONT, labelcolor=GRAY)
    axes.spines[:].set_visible(False)
    if grid:
        axes.grid(color=LIGHT_GRAY, linewidth=0.8)
        axes.set_axisbelow(True)
        axes.spines.bottom.set(visible=True, color=GRAY)
    return axes


def set_subtitle(axes: Axes, text: str) -> None:
    axes.set_title(text, loc="left", color=GRAY, size=SMALL_FONT)


def add_caption(axes: Axes, x: float, top: float, text: str) -> Text:
    """Add `text` centered below the point (x, top)."""
    return axes.text(x, top, text, ha="center", va="top", color=DARK_GRAY, size=SMALL_FONT)


def add_legend(axes: Axes, column_count: int = 4) -> None:
    """Add the legend of `axes` above the plot area, where it covers no data."""
    options: dict[str, Any] = {"frameon": False, "fontsize": SMALL_FONT, "labelcolor": DARK_GRAY, "ncols": column_count}
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", **options)


def escape_label(label: object, max_length: int = 18) -> str:
    """Return `label` as one line with mathtext escaped. Elide the middle, since names tend to differ at the ends."""
    text = escape_control_characters(" ".join(str(label).split()))
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"
    return text.replace("$", r"\$")


def set_x_tick_labels(axes: Axes, labels: Sequence[str]) -> None:
    """Label the x positions 0, 1, ..., and rotate the labels if they would overlap."""
    overlaps = len(labels) * (max(map(len, labels)) + 1) > 10 * axes.figure.bbox.width / axes.figure.dpi
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if overlaps else {}
    axes.set_xticks(range(len(labels)), labels, **rotation)


def truncate_middle[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` items, taken equally from the start and the end."""
    return list(items) if len(items) <= max_count else [*items[: max_count // 2], *items[-(max_count // 2) :]]
