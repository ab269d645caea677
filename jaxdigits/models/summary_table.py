"""The result of `jd.summary`: a model's layers with their output shapes, parameter counts and FLOPs."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from jaxdigits.errors import escape_control_characters
from jaxdigits.utils.formatting import TextTable, format_shape

MAX_BAR_WIDTH = 21


@dataclass(frozen=True)
class LayerRow:
    """One layer of a `Summary`.

    Attributes:
        name: The layer's label, or its path in a Flax module.
        shape: The output shape for one example.
        parameters: The number of parameters.
        flops: The FLOPs of the forward pass for one example. A multiply-add counts as two.
    """

    name: str
    shape: tuple[int, ...]
    parameters: int
    flops: int


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's layers. Prints as a table.

    Attributes:
        title: The recipe's name.
        rows: The input, then each layer in execution order.
    """

    title: str
    rows: tuple[LayerRow, ...]

    @property
    def parameters(self) -> int:
        """The total number of parameters."""
        return sum(row.parameters for row in self.rows)

    @property
    def flops(self) -> int:
        """The total FLOPs of the forward pass for one example."""
        return sum(row.flops for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Convert the summary to JSON-serializable values.

        Returns:
            A dict with the keys `title`, `parameters`, `flops` and `layers`, which has a dict for each row.
        """
        layers = [asdict(row) | {"shape": list(row.shape)} for row in self.rows]
        return {"title": self.title, "parameters": self.parameters, "flops": self.flops, "layers": layers}

    def to_table(self) -> TextTable:
        """Format the summary as a table.

        Returns:
            A row for each layer, then a row of totals.
        """
        rows = [(row.name, format_shape(row.shape), f"{row.parameters:,}", f"{row.flops:,}") for row in self.rows]
        total = ("Total", "", f"{self.parameters:,}", f"{self.flops:,}")
        return TextTable(("Layer", "Output", "Parameters", "FLOPs"), [*rows, total], self.title)

    def __repr__(self) -> str:
        header, *layers, total = self.to_table().format_lines()
        separator = "─" * len(header)
        lines = [f"{line}  {self._draw_size_bar(row)}".rstrip() for line, row in zip(layers, self.rows, strict=True)]
        return "\n".join([escape_control_characters(self.title), header, separator, *lines, separator, total])

    def _repr_html_(self) -> str:
        return self.to_table().__html__()

    def _draw_size_bar(self, row: LayerRow) -> str:
        """Draw a centered bar that grows with the output size: solid for a feature map, shaded for a vector."""
        relative_size = math.prod(row.shape) / max(math.prod(other.shape) for other in self.rows)
        width = 1 + 2 * round(MAX_BAR_WIDTH // 2 * math.sqrt(relative_size))
        return (("█" if len(row.shape) > 1 else "▒") * width).center(MAX_BAR_WIDTH)
