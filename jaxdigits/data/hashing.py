"""Content hashes of examples, independent of file format and dtype. Runs store them, so they must not change."""

import numpy as np
import xxhash

from jaxdigits.data.array_validation import is_uint8_value
from jaxdigits.data.chunking import iter_chunks
from jaxdigits.data.images import ImageFiles, read_pixels
from jaxdigits.data.labels import are_class_labels, normalize_class_labels


def hash_examples(x: np.ndarray | ImageFiles) -> np.ndarray:
    """Return (N,) uint64 hashes, which are equal for examples with equal values."""
    return hash_examples_with_shape(x)[0]


def hash_examples_with_shape(x: np.ndarray | ImageFiles) -> tuple[np.ndarray, tuple[int, ...] | None]:
    """Return the hashes and the example shape, which is None for mixed image sizes. Decodes each file once."""
    if not isinstance(x, ImageFiles):
        return np.array([value for chunk in iter_chunks(x) for value in _hash_chunk(chunk)], np.uint64), x.shape[1:]
    hashes, shapes = zip(*x.map(_hash_image_file), strict=True)
    return np.array(hashes, np.uint64), max(shapes) if len({shape[:2] for shape in shapes}) == 1 else None


def compute_fingerprint(x: np.ndarray | ImageFiles, y: np.ndarray | None) -> str:
    """Return an order-dependent hex digest of the inputs `x` and the labels `y`."""
    return combine_hashes(hash_examples(x), y)


def combine_hashes(hashes: np.ndarray, y: np.ndarray | None) -> str:
    """Return `compute_fingerprint(x, y)` from `hashes = hash_examples(x)`, without reading `x` again."""
    digest = xxhash.xxh3_64(hashes.astype("<u8").tobytes())
    if y is not None:
        y = np.asarray(y)
        labels = normalize_class_labels(y) if are_class_labels(y) else y.astype("<f4")
        digest.update(repr(labels.tolist()).encode() if labels.dtype.kind == "U" else labels.tobytes())
    return digest.hexdigest()


def _hash_image_file(path: str) -> tuple[int, tuple[int, ...]]:
    pixels = read_pixels(path)
    return _hash_chunk(pixels[None])[0], pixels.shape


def _hash_chunk(chunk: np.ndarray) -> list[int]:
    rows = np.ascontiguousarray(chunk).reshape(len(chunk), -1)
    if rows.dtype != np.uint8:
        # A row that fits uint8 is hashed as uint8, whatever its dtype. Adding 0 turns -0.0 into 0.0.
        rows = rows.astype(np.float32) + np.float32(0)
        row_fits = is_uint8_value(rows).all(axis=1)
        rows = [row.astype(np.uint8) if fits else row for row, fits in zip(rows, row_fits, strict=True)]
    return list(map(xxhash.xxh3_64_intdigest, rows))
