"""Grids of images and feature maps. Images may have any dtype and value range."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxdigits.errors import UserError
from jaxdigits.evaluation.metrics import Evaluation
from jaxdigits.plots import style
from jaxdigits.utils.formatting import format_count, format_number, format_shape

type Tiles = np.ndarray | Sequence[np.ndarray]  # each (H, W) or (H, W, 3), in [0, 1]

MAX_COLUMNS, MAX_ROWS = 8, 4
MAX_CHANNELS, MAX_LAYERS = 12, 24
CHARACTERS_PER_LINE = 97  # at SMALL_FONT and FIGURE_WIDTH
GAP = 0.08  # between images, as a fraction of the column width


def samples(images: np.ndarray, labels: Sequence[object] | np.ndarray | None = None) -> Figure:
    """Plot up to 32 images in a grid.

    Args:
        images: (N, H, W, C) or (N, H, W) images.
        labels: (N,) captions, or None.

    Returns:
        The figure.

    Raises:
        UserError: If `images` is empty or has another rank, or `labels` has another length.
    """
    if labels is not None and len(labels) != len(images):
        raise UserError(f"labels and images must have the same length, got {len(labels):,} and {len(images):,}.")
    tiles = _normalize_images(images[: MAX_ROWS * MAX_COLUMNS])
    captions = [] if labels is None else [style.escape_label(label) for label in labels[: len(tiles)]]
    return _create_grid("A grid of example images", tiles, captions)


def augmented(originals: np.ndarray, variants: np.ndarray) -> Figure:
    """Plot up to 4 images, each in a row with up to 7 of its augmented variants.

    Args:
        originals: (N, H, W, C) images.
        variants: (N, V, H, W, C) augmented images, V for each original.

    Returns:
        The figure.

    Raises:
        UserError: If the shapes do not match.
    """
    if len(originals) != len(variants) or np.ndim(variants) != np.ndim(originals) + 1:
        shapes = f"{np.shape(originals)} and {np.shape(variants)}"
        raise UserError(f"originals and variants must have shapes (N, H, W, C) and (N, V, H, W, C), got {shapes}.")
    variants = np.asarray(variants[:MAX_ROWS, : MAX_COLUMNS - 1])
    row_count, variant_count = variants.shape[:2]
    original_tiles = _normalize_images(originals[:row_count])
    variant_rows = np.split(_normalize_images(np.concatenate(variants)), row_count)
    tiles = [tile for original, row in zip(original_tiles, variant_rows, strict=True) for tile in (original, *row)]
    figure = _create_grid("Images, each beside its augmented variants", tiles, (), variant_count + 1, top_margin=0.25)
    [axes] = figure.axes
    for column, heading in enumerate(["original", "augmented"]):
        axes.text(column + GAP / 2, -0.04, heading, color=style.GRAY, size=style.SMALL_FONT, va="bottom")
    axes.axvline(1, color=style.ORANGE, linewidth=1.5)
    return figure


def mistakes(images: np.ndarray, evaluation: Evaluation) -> Figure:
    """Plot the most confident misclassifications, or the largest errors of a regression.

    Args:
        images: (N, H, W, C) or (N, H, W) the evaluated images, in evaluation order.
        evaluation: The evaluation of those N images.

    Returns:
        The figure, with up to 32 images.

    Raises:
        UserError: If `images` has another length or rank.
    """
    if len(images) != evaluation.examples:
        raise UserError(f"images must be the {evaluation.examples:,} evaluated examples, got {len(images):,} images.")
    indices = evaluation.mistakes(MAX_ROWS * MAX_COLUMNS)
    if not len(indices):
        message = f"No mistakes in {format_count(evaluation.examples, 'example')}"
        figure = style.create_figure(message, 0.6)
        figure.text(0.5, 0.5, message, ha="center", va="center", color=style.GRAY, size=style.NORMAL_FONT)
        return figure
    alt_text = "The worst mistakes, each with its target and prediction"
    captions = [_format_error_caption(evaluation, index) for index in indices]
    return _create_grid(alt_text, _normalize_images(images[indices]), captions)


def activations(layers: Mapping[str, np.ndarray]) -> Figure:
    """Plot each layer's output for one example: the first 12 channels of a feature map, or all values of a vector.

    Args:
        layers: The (H, W, C) or (D,) output by layer name. Of more than 24 layers, the middle ones are omitted.

    Returns:
        The figure.

    Raises:
        UserError: If `layers` is empty, or an output has more than three axes.
    """
    if not layers:
        raise UserError("layers is empty. Expected {layer name: output for one example}.")
    names = style.truncate_middle(list(layers), MAX_LAYERS)
    figure = style.create_figure(f"The outputs of {format_count(len(names), 'layer')} for one example", len(names))
    if len(names) < len(layers):
        title = f"The first and last {len(names) // 2} of {len(layers):,} layers"
        figure.suptitle(title, color=style.GRAY, size=style.SMALL_FONT)

    for axes, name in zip(figure.subplots(len(names), squeeze=False)[:, 0], names, strict=True):
        values = np.asarray(layers[name], dtype=np.float32)
        title = f"{style.escape_label(name, 50)}  ·  {format_shape(values.shape)}"
        if values.ndim > 3:
            raise UserError(f"layers[{name!r}] must be one example's output with no batch axis, got {values.shape}.")
        if values.ndim == 3 and values.shape[:2] != (1, 1):
            channels = [_rescale(channel) for channel in np.moveaxis(values[..., :MAX_CHANNELS], -1, 0)]
            _draw_tiles(axes, channels, MAX_CHANNELS, row_height=1, cmap="viridis")
            title += f", first {len(channels)} channels" if len(channels) < values.shape[-1] else ""
        else:
            style.style_axes(axes).stairs(values.ravel(), np.arange(values.size + 1) - 0.5, fill=True, color=style.BLUE)
            axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
            axes.xaxis.grid(False)
            axes.margins(x=0)
        style.set_subtitle(axes, title)
    return figure


def _format_error_caption(evaluation: Evaluation, index: int) -> str:
    target, prediction, classes = evaluation.targets[index], evaluation.predicted[index], evaluation.classes
    if classes is None:
        return f"is {format_number(target)}\nsaid {format_number(prediction)}"
    target_name, predicted_name = (style.escape_label(classes[i], 13) for i in (target, prediction))
    if prediction < 0:
        return f"is {target_name}\nblank page"
    return f"is {target_name}\nsaid {predicted_name}\n{evaluation.outputs[index, prediction]:.1%} sure"


def _create_grid(
    alt_text: str, tiles: Tiles, captions: Sequence[str], max_columns: int = MAX_COLUMNS, top_margin: float = 0
) -> Figure:
    """Create a figure with as many `tiles` as fit with their captions. One data unit is the width of a column."""
    caption_length = max((len(line) for caption in captions for line in caption.splitlines()), default=0)
    max_columns = min(max_columns, CHARACTERS_PER_LINE // (caption_length + 1))
    tiles, captions = tiles[: MAX_ROWS * max_columns], captions[: MAX_ROWS * max_columns]
    unit_inches, column_count = style.FIGURE_WIDTH / max(max_columns, 5), min(max_columns, len(tiles))
    tile_height = float(np.clip(tiles[0].shape[0] / tiles[0].shape[1], 0.3, 2))
    caption_inches = max((0.15 * (caption.count("\n") + 1) + 0.06 for caption in captions), default=0)
    row_height = tile_height + caption_inches / unit_inches
    height = math.ceil(len(tiles) / column_count) * row_height

    figure = style.create_figure(alt_text, (height + top_margin) * unit_inches, column_count * unit_inches)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    _draw_tiles(axes, tiles, column_count, row_height, tile_height)
    axes.set_ylim(height, -top_margin)
    for index, caption in enumerate(captions):
        row, column = divmod(index, column_count)
        style.add_caption(axes, column + 0.5, row * row_height + tile_height, caption)
    return figure


def _draw_tiles(
    axes: Axes, tiles: Tiles, column_count: int, row_height: float, tile_height: float = 1, cmap: str = "gray"
) -> None:
    """Fit each tile in a box of 1 by `tile_height`. One `Axes` for all tiles renders much faster than one each."""
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        scale = min((tile_height - GAP) / tile.shape[0], (1 - GAP) / tile.shape[1])
        half_height, half_width = np.array(tile.shape[:2]) / 2 * scale
        x, y = column + 0.5, row * row_height + tile_height / 2
        extent = (x - half_width, x + half_width, y + half_height, y - half_height)
        axes.imshow(tile, cmap=cmap, vmin=0, vmax=1, extent=extent)
    axes.set(xlim=(0, column_count), ylim=(math.ceil(len(tiles) / column_count) * row_height, 0), anchor="W")
    axes.set_axis_off()


def _normalize_images(images: np.ndarray) -> np.ndarray:
    """Rescale `images` jointly to [0, 1]. Average the channels unless there are three."""
    images = np.asarray(images)
    if images.ndim not in (3, 4) or not images.size:
        raise UserError(f"images must be a non-empty (N, H, W, C) or (N, H, W) array, got shape {images.shape}.")
    values = images.astype(np.float32)
    if values.ndim == 4 and values.shape[-1] != 3:
        values = values.mean(axis=-1)
    return _rescale(values, from_zero=images.dtype == np.uint8)


def _rescale(values: np.ndarray, from_zero: bool = False) -> np.ndarray:
    """Map [min, max], or [0, max] if `from_zero`, to [0, 1]. Non-finite values become 0."""
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return np.zeros_like(values)
    low, high = 0 if from_zero else values[is_finite].min(), values[is_finite].max()
    return np.where(is_finite, (values - low) / (high - low or 1), 0)
