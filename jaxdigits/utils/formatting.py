"""Formatting of numbers and tables for terminals, notebooks and the HTML report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from jaxdigits.errors import escape_control_characters

UNDEFINED = "n/a"


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with two decimals."""
    return f"{fraction:.2%}" if math.isfinite(fraction) else UNDEFINED


def format_number(value: float) -> str:
    """Format `value` with four significant digits, or as an integer if its magnitude is in [1e3, 1e12)."""
    if not math.isfinite(value):
        return UNDEFINED
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:.4g}"


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by `noun`, pluralized with "s"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_shape(shape: Sequence[int]) -> str:
    """Format `shape` as in "28x28x1". A scalar's shape is "1"."""
    return "x".join(map(str, shape)) or "1"


@dataclass(frozen=True)
class TextTable:
    """A table of strings that renders as text or HTML. The first column is left-aligned, the others right-aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""

    def format_lines(self) -> list[str]:
        """Return the header and the rows as lines of equal width."""
        rows = [[_escape_cell(cell) for cell in row] for row in (self.header, *self.rows)]
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in rows]

    def __html__(self) -> str:
        """Return escaped HTML. Jinja calls this method by name."""
        caption = f"<caption>{escape(self.caption)}</caption>" if self.caption else ""
        head = _render_row(self.header, "th")
        body = "\n".join(_render_row(cells, "td") for cells in self.rows)
        # The CSS classes stop notebooks from typesetting text between dollar signs as math.
        attributes = 'class="tex2jax_ignore mathjax_ignore"'
        return f"<table {attributes}>{caption}<thead>{head}</thead>\n<tbody>{body}</tbody></table>"


def _render_row(cells: Sequence[str], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _escape_cell(text: str) -> str:
    return escape_control_characters(text).replace("\n", r"\n").replace("\t", r"\t")
