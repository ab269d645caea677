"""Predict with the model that jaxdigits exported to this directory. This script does not import jaxdigits.

    python predict.py FILE...                # image files, a CSV with the model's columns, or an .npy of inputs
    python predict.py --stablehlo FILE...

The first form requires numpy and onnxruntime. The second, and an export without model.onnx, require jax and
flatbuffers. Image files require pillow. From Python, call `predict(x)` on raw inputs or on the result of `read(path)`.
"""

import argparse
import csv
import json
import re
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

DIRECTORY = Path(__file__).parent
MODEL = json.loads((DIRECTORY / "model.json").read_bytes())
CLASSES, INPUT, SHAPE = MODEL["classes"], MODEL["input"], tuple(MODEL["input"]["shape"])
BATCH_SIZE = max(1, 2**15 // int(np.prod(SHAPE)))


def predict(x: ArrayLike, *, stablehlo: bool = False) -> np.ndarray:
    """Run the model.

    Args:
        x: (N, *SHAPE) raw inputs. A trailing axis of size 1 may be omitted.
        stablehlo: Whether to run model.stablehlo with JAX even if model.onnx exists.

    Returns:
        (N, K) probabilities in the order of `CLASSES`, or (N,) values in a regression.

    Raises:
        ValueError: If `x` is empty, has another shape, or has values that the model does not accept.
    """
    x = np.asarray(x)
    if not len(x) or (x.shape[1:] != SHAPE and (*x.shape[1:], 1) != SHAPE):
        raise ValueError(f"x must have one or more examples of shape {SHAPE}, got an array of shape {x.shape}.")
    if not np.isfinite(x).all():
        raise ValueError("x contains a missing or infinite value.")
    if INPUT["dtype"] == "uint8" and not np.array_equal(x, x.astype(np.uint8)):
        raise ValueError("x must contain integer pixel values from 0 to 255. The model normalizes its inputs.")
    model, x = _load_model(stablehlo or "model.onnx" not in MODEL["files"]), x.reshape(-1, *SHAPE)
    return np.concatenate([model(x[i : i + BATCH_SIZE].astype(INPUT["dtype"])) for i in range(0, len(x), BATCH_SIZE)])


def read(path: str | Path) -> np.ndarray:
    """Read an image, a CSV or an .npy file as (N, *SHAPE) inputs for `predict`."""
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        return np.load(path)
    return _read_csv(path) if suffix == ".csv" else _read_image(path)[None]


@cache
def _load_model(stablehlo: bool) -> Callable[[np.ndarray], Any]:
    if stablehlo:
        import jax.export

        return jax.jit(jax.export.deserialize(bytearray((DIRECTORY / "model.stablehlo").read_bytes())).call)
    import onnxruntime

    session = onnxruntime.InferenceSession(DIRECTORY / "model.onnx", providers=["CPUExecutionProvider"])
    return lambda x: session.run([MODEL["output"]["name"]], {INPUT["name"]: x})[0]


def _read_csv(path: str | Path) -> np.ndarray:
    if not (columns := INPUT.get("columns")):
        raise ValueError(f"The model has no named columns. Pass an .npy of examples of shape {SHAPE}.")
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, restval="")
        if invalid := [name for name in columns if (rows.fieldnames or []).count(name) != 1]:
            raise ValueError(f"Missing or duplicate CSV columns: {', '.join(invalid)}.")
        booleans, table = {"true": 1, "false": 0}, []
        for row in rows:
            if None in row:
                raise ValueError(f"Line {rows.line_num} has more cells than the header.")
            table.append([float(booleans.get(row[name].lower(), row[name])) for name in columns])
    return np.array(table, np.float32)


def _read_image(path: str | Path) -> np.ndarray:
    """Decode as in training: apply the EXIF orientation, composite onto white, and resize bilinearly."""
    from PIL import ExifTags, Image, ImageOps

    low, high = INPUT.get("range", (-1, -1))
    if low < 0 or high > 255 or SHAPE[2] not in (1, 3):
        raise ValueError(f"The model does not take standard images. Pass an .npy of examples of shape {SHAPE}.")
    size = SHAPE[1], SHAPE[0]
    with Image.open(path, formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]) as file:
        file.draft(None, size[::-1] if file.getexif().get(ExifTags.Base.Orientation, 1) > 4 else size)
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):
        raise ValueError("The image has more than 8 bits per channel. Convert it to 8 bits.")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    resize = ImageOps.fit if INPUT["resize"] == "crop" else Image.Image.resize
    image = resize(image.convert(mode), size, Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image.convert("L" if SHAPE[2] == 1 else "RGB")))
    if INPUT["light_on_black"] and np.median([pixels[0], pixels[-1]]) > 45:
        raise ValueError("The model expects light strokes on black. For ink on paper, use jaxdigits --handwriting.")
    return pixels / 255 if INPUT["dtype"] != "uint8" and high <= 1 + 1e-6 else pixels


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="FILE")
    parser.add_argument("--stablehlo", action="store_true", help="run model.stablehlo with JAX")
    arguments = parser.parse_args()
    rows: list[list[Any]] = [["id", "label", "confidence"] if CLASSES else ["id", "prediction"]]
    for path in arguments.files:
        try:
            outputs = predict(read(path), stablehlo=arguments.stablehlo)
        except (OSError, ValueError, ImportError) as error:
            parser.exit(2, f"Error: {path}: {error}\n")
        for row_number, output in enumerate(outputs, 1):
            prediction = [CLASSES[output.argmax()], output.max()] if CLASSES else [output]
            rows.append([row_number if Path(path).suffix.lower() in (".csv", ".npy") else path, *prediction])
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)


if __name__ == "__main__":
    main()
