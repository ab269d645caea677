"""`InputSpec`: the input format that a model was trained on, and the conversion of other data to it."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from jaxdigits.data.array_validation import describe_shape
from jaxdigits.data.chunking import compute_value_range
from jaxdigits.data.conversion import convert_inputs, infer_white_level, rescale_pixels
from jaxdigits.data.images import ImageFiles, ResizeMode, Size, resize_images
from jaxdigits.data.naming_conventions import normalize_column_name
from jaxdigits.data.split import Split
from jaxdigits.errors import UserError, make_unknown_name_error

MAX_BLACK_INTENSITY = 0.05


@dataclass(frozen=True)
class StrokeStatistics:
    """The median stroke geometry and intensities (0 to 1) of the training images. The defaults are those of MNIST."""

    strokes: bool = True
    """Whether the images are strokes on a uniform background. If False, the other fields are undefined."""
    background: float = 0.0
    """The background intensity."""
    ink: float = 1.0
    """The stroke intensity."""
    extent: float = 0.71
    """The longer side of the strokes' bounding box, as a fraction of the shorter side of the image."""
    stroke_width: float = 0.125
    """The stroke width, as a fraction of the longer side of the bounding box."""

    @property
    def light_on_black(self) -> bool:
        """Whether the images are light strokes on a black background."""
        return self.strokes and self.background <= MAX_BLACK_INTENSITY


@dataclass(frozen=True)
class InputSpec:
    """The format of one training example."""

    shape: tuple[int, ...]
    """(H, W, C) for images, or (F,) for features."""
    columns: tuple[str, ...] | None = None
    """The F feature names, if the training table had a header."""
    resize: ResizeMode = "squash"
    """How images are resized: "squash" ignores the aspect ratio, and "crop" keeps it."""
    dtype: str = "uint8"
    """The dtype of the training inputs."""
    low: float = 0.0
    """The minimum of the training inputs."""
    high: float = 255.0
    """The maximum of the training inputs."""
    target: str | None = None
    """The name of the target column, which selects the labels of evaluation tables."""
    framing: StrokeStatistics | None = None
    """The stroke statistics of the training images, if they were measured."""
    resizes_arrays: bool = False
    """Whether image arrays are resized to `shape`, as image files always are."""

    @property
    def intensity_range(self) -> tuple[float, float]:
        """The pixel values of black and white."""
        white_level = infer_white_level(self.low, self.high)
        return (0, white_level) if white_level else (self.low, self.high)

    def has_labels(self, split: Split) -> bool:
        """Return whether `split.y` contains labels, and not a feature such as `y` that was inferred as the target."""
        features = map(normalize_column_name, self.columns or ())
        return split.y is not None and normalize_column_name(split.target or "") not in features


def prepare_training_inputs(
    split: Split, image_size: Size | None = None, resize: ResizeMode = "squash", *, resizes_arrays: bool = False
) -> tuple[np.ndarray, InputSpec]:
    """Return the inputs of `split` as an (N, *spec.shape) array, and their spec. `image_size` is (height, width)."""
    if resize not in get_args(ResizeMode):
        raise make_unknown_name_error("resize", resize, get_args(ResizeMode))
    split.validate_columns()
    if isinstance(split.x, ImageFiles):
        x = split.x.decode(image_size and (image_size[0], image_size[1]), resize=resize)
        spec = InputSpec(x.shape[1:], resize=resize)
    else:
        x = split.x
        if resizes_arrays and image_size and x.ndim == 4:
            x = resize_images(x, image_size, resize)
        columns = split.columns if x.ndim == 2 else None
        spec = InputSpec(x.shape[1:], columns, resize, x.dtype.name, *compute_value_range(split.x))
    return x, replace(spec, target=split.target, resizes_arrays=resizes_arrays and x.ndim == 4)


def prepare_inputs(split: Split, spec: InputSpec) -> np.ndarray:
    """Convert the inputs of `split` to an (N, *spec.shape) array. Raises `UserError` if they do not match `spec`."""
    x, shape, bounds = split.x, spec.shape, (spec.low, spec.high)
    if isinstance(x, ImageFiles):
        if len(shape) != 3 or shape[2] not in (1, 3):
            raise UserError(f"{split.source} has image files, but the model takes {describe_shape(shape)} as arrays.")
        pixels = x.decode((shape[0], shape[1]), shape[2], spec.resize)
        return rescale_pixels(pixels, (0, 255), bounds, spec.dtype, split.source)
    if spec.resizes_arrays and x.ndim == 4:
        x = resize_images(x, (shape[0], shape[1]), spec.resize)
    return convert_inputs(split, x, shape, spec.columns, spec.dtype, bounds)
