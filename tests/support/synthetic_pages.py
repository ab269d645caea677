"""Synthetic images of handwriting: a digit's strokes on various backgrounds, under various lighting."""

import io
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from scipy import ndimage

INK_COLORS = [(20, 20, 25), (30, 50, 160), (190, 30, 40), (20, 120, 60), (70, 70, 80)]
BACKGROUND_COLORS = [(255, 255, 255), (240, 235, 220), (250, 240, 140), (200, 220, 240), (190, 160, 120)]
LINE_COLORS = [(150, 180, 220), (170, 170, 170), (130, 140, 160), (220, 170, 180)]


@dataclass(frozen=True)
class PageStyle:
    """Lengths are fractions of `digit_size`. Each page samples the strength of an effect, up to its setting."""

    digit_size: int = 48  # pixels
    margin: float = 0.6
    stroke_width: float = 0.07
    ink_colors: tuple = tuple(INK_COLORS)
    background_colors: tuple = tuple(BACKGROUND_COLORS)
    line_colors: tuple = tuple(LINE_COLORS)
    ruling: str = ""  # lines, squares, dots or box
    tilt_degrees: float = 4
    gradient: float = 0.15
    shadow: float = 0.0
    shadow_blur: float = 0.2
    min_brightness: float = 0.6
    grain: float = 0.0
    speck_count: int = 0
    has_neighbors: bool = False
    has_desk: bool = False
    noise_std: float = 3
    is_jpeg: bool = True


PHOTO_STYLE = PageStyle(digit_size=90, margin=6, gradient=0.4, shadow=0.4, shadow_blur=1, speck_count=4)
PAGE_STYLES = {
    "plain": PageStyle(),
    "thin pen": PageStyle(digit_size=110, stroke_width=0.02),
    "marker": PageStyle(stroke_width=0.2),
    "pencil": PageStyle(
        ink_colors=((150, 150, 150),), background_colors=BACKGROUND_COLORS[:2], grain=0.6, stroke_width=0.05
    ),
    "tight crop": PageStyle(margin=0),
    "tight crop, marker": PageStyle(margin=0, stroke_width=0.18),
    "uneven light": PageStyle(gradient=0.6, shadow=0.5, min_brightness=0.4),
    "hard shadow": PageStyle(shadow=0.5, shadow_blur=0.02),
    "ruled": PageStyle(ruling="lines"),
    "squared": PageStyle(ruling="squares"),
    "ruled, small and dim": PageStyle(
        digit_size=28, margin=0.4, ruling="lines", line_colors=((140, 140, 150),), min_brightness=0.45
    ),
    "squared in black": PageStyle(digit_size=70, ruling="squares", line_colors=((50, 50, 50),)),
    "squared, pencil": PageStyle(
        ruling="squares", ink_colors=((130, 130, 130),), background_colors=BACKGROUND_COLORS[:2], grain=0.4
    ),
    "dotted": PageStyle(ruling="dots"),
    "box": PageStyle(ruling="box", line_colors=((40, 40, 40), (120, 120, 120)), margin=0.8, tilt_degrees=2),
    "specks and neighbors": PageStyle(speck_count=6, has_neighbors=True),
    "noisy": PageStyle(noise_std=12),
    "chalk": PageStyle(
        ink_colors=((235, 235, 230), (240, 230, 130)),
        background_colors=((35, 60, 45), (25, 25, 25)),
        grain=0.5,
        stroke_width=0.1,
    ),
    "whole page": PHOTO_STYLE,
    "whole page, squared": replace(PHOTO_STYLE, ruling="squares"),
    "page on a desk": replace(PHOTO_STYLE, ruling="lines", has_desk=True, background_colors=BACKGROUND_COLORS[:4]),
}


def make_page(digit, style, rng):
    """Return an RGB image of `digit`, an array of light strokes on black at any size. None gives a blank page."""
    strokes = (
        np.zeros((style.digit_size, style.digit_size * 3 // 4), np.float32)
        if digit is None
        else _redraw_strokes(digit, style)
    )
    margins = (rng.uniform(0.3, 1.2, (2, 2)) * style.margin * style.digit_size).astype(int)
    if style.has_desk:
        margins += 3 * style.digit_size
    coverage = np.pad(strokes, margins)
    y, x = np.indices(coverage.shape, np.float32)
    y, x = (
        (y - margins[0, 0] - len(strokes) / 2) / style.digit_size,
        (x - margins[1, 0] - strokes.shape[1] / 2) / style.digit_size,
    )
    if style.has_neighbors:
        visible_width = min(margins[1, 0] // 3, strokes.shape[1] // 3)
        coverage[margins[0, 0] :][: len(strokes), :visible_width] = strokes[:, strokes.shape[1] - visible_width :]
    for row, column in rng.integers(0, coverage.shape, (style.speck_count, 2)):
        coverage[row : row + rng.integers(1, 4), column : column + rng.integers(1, 4)] = 1
    coverage = ndimage.gaussian_filter(coverage * (1 - style.grain * rng.random(coverage.shape, np.float32)), 0.6)

    background_color, line_color, ink_color = (
        np.float32(rng.choice(colors)) for colors in (style.background_colors, style.line_colors, style.ink_colors)
    )
    angle = np.radians(rng.uniform(-1, 1) * style.tilt_degrees).item()
    page_y, page_x = y + angle * x + 0.002 * x**2, x - angle * y
    pixels = background_color * (1 - _draw_ruling(page_y, page_x, style, rng)[..., None] * (1 - line_color / 255))
    pixels += coverage[..., None] * (
        ink_color * (background_color / 255 if ink_color.sum() < background_color.sum() else 1) - pixels
    )
    if style.has_desk:
        edges = np.minimum.reduce([page_y - y.min(), y.max() - page_y, page_x - x.min(), x.max() - page_x])
        texture = ndimage.gaussian_filter(rng.standard_normal(coverage.shape, np.float32), (1.5, 20))
        pixels = np.where(
            edges[..., None] > 1.8, pixels, (1 + 0.2 * texture / texture.std())[..., None] * [110, 75, 45]
        )
    pixels *= _compute_illumination(y, x, style, rng)[..., None]
    pixels += style.noise_std * rng.standard_normal((*coverage.shape, 1), np.float32)
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    if not style.is_jpeg:
        return image
    image.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(60, 95)))
    return Image.open(file).convert("RGB")


def _redraw_strokes(digit, style):
    """Redraw the skeleton of `digit` with the stroke width of `style`."""
    image = Image.fromarray(np.squeeze(digit))
    image = image.crop(image.point(lambda value: 255 * (value > 60)).getbbox())
    size = [max(1, round(side * 120 / max(image.size))) for side in image.size]
    mask = np.pad(np.asarray(image.resize(size, Image.Resampling.BICUBIC)) > 90, 20)
    skeleton = _skeletonize(mask)
    drawn = Image.fromarray(np.uint8(255) * (ndimage.distance_transform_edt(~skeleton) <= style.stroke_width * 60))
    drawn = drawn.crop(drawn.getbbox())
    size = [max(1, round(side * style.digit_size / max(drawn.size))) for side in drawn.size]
    return np.asarray(drawn.resize(size, Image.Resampling.HAMMING), np.float32) / 255


def _skeletonize(mask):
    """Apply Zhang-Suen thinning."""
    offsets = [(-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)]
    mask = mask.copy()
    for step in range(30):
        rows, columns = np.nonzero(mask)
        neighbors = np.stack([mask[rows + dy, columns + dx] for dy, dx in offsets])
        north, east, south, west = np.roll(neighbors[::2], 2 * (step % 2), axis=0)
        count, transition_count = neighbors.sum(axis=0), (~neighbors & np.roll(neighbors, -1, axis=0)).sum(axis=0)
        is_removable = (count >= 3) & (count <= 6) & (transition_count == 1) & ~(east & south & (north | west))
        mask[rows[is_removable], columns[is_removable]] = False
    return mask


def _draw_ruling(page_y, page_x, style, rng):
    spacing = rng.uniform(0.7, 1.5) if style.ruling == "lines" else rng.uniform(0.4, 1.0)
    row_distance, column_distance = (
        abs((position + rng.random()) % spacing - spacing / 2) for position in (page_y, page_x)
    )
    distances = {
        "lines": row_distance,
        "squares": np.minimum(row_distance, column_distance),
        "dots": np.hypot(row_distance, column_distance) / 1.5,
        "box": abs(np.maximum(abs(page_y), abs(page_x)) - rng.uniform(0.55, 0.8)),
    }
    half_width = max(0.7 / style.digit_size, rng.uniform(0.01, 0.022))
    return np.exp(-((distances[style.ruling] / half_width) ** 2)) if style.ruling else np.zeros_like(page_y)


def _compute_illumination(y, x, style, rng):
    slope, edge = (float(np.cos(angle)) * y + float(np.sin(angle)) * x for angle in rng.uniform(0, 2 * np.pi, 2))
    falloff = 1 - rng.uniform(0.5, 1) * style.gradient * (slope - slope.min()) / np.ptp(slope)
    shade = (1 + np.tanh((edge - rng.uniform(-0.5, 0.5) * edge.max()) / style.shadow_blur)) / 2
    return rng.uniform(style.min_brightness, 1) * falloff * (1 - rng.uniform(0.5, 1) * style.shadow * shade)
