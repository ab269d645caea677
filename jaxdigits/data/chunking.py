"""Chunked array operations along the first axis, which never load a whole memory-mapped array into memory."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from jaxdigits.errors import UserError
from jaxdigits.utils.filesystem import get_cache_directory, write_atomically

CHUNK_ELEMENTS = 1 << 20
MEMMAP_THRESHOLD_BYTES = 64 << 20

Shape = tuple[int, ...]
ArrayTransform = Callable[[np.ndarray], np.ndarray]


def iter_chunk_slices(shape: Shape) -> Iterator[slice]:
    """Partition the first axis of `shape` into slices of about `CHUNK_ELEMENTS` elements."""
    row_count = max(1, CHUNK_ELEMENTS // max(1, math.prod(shape[1:])))
    return (slice(start, start + row_count) for start in range(0, shape[0], row_count))


def iter_chunks(x: np.ndarray) -> Iterator[np.ndarray]:
    return (np.asarray(x[chunk_slice]) for chunk_slice in iter_chunk_slices(x.shape))


def compute_value_range(x: np.ndarray) -> tuple[float, float]:
    return float(x.min()), float(x.max())


def convert_array(x: np.ndarray, dtype: DTypeLike, transform: ArrayTransform | None = None) -> np.ndarray:
    """Apply `transform` to each chunk of `x` and cast to `dtype`. Returns `x` itself if both are no-ops."""
    if transform is None and x.dtype == dtype:
        return x
    return concatenate_chunks(map(transform or np.asarray, iter_chunks(x)), x.shape, dtype, like=x)


def take_rows(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    shape = (len(indices), *x.shape[1:])
    chunks = (x[indices[chunk_slice]] for chunk_slice in iter_chunk_slices(shape))
    return concatenate_chunks(chunks, shape, x.dtype, like=x)


def concatenate_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    chunks = (chunk for x in arrays for chunk in iter_chunks(x))
    return concatenate_chunks(chunks, shape, np.result_type(*arrays), like=max(arrays, key=len))


def save_rows(path: Path, rows: Iterable[np.ndarray], shape: Shape, dtype: DTypeLike) -> None:
    """Stream `rows` into an `.npy` file at `path`, which is replaced atomically."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(np.ascontiguousarray(row, dtype).data for row in rows)


def concatenate_chunks(chunks: Iterable[np.ndarray], shape: Shape, dtype: DTypeLike, like: np.ndarray) -> np.ndarray:
    """Concatenate `chunks`. If `like` is memory-mapped, a large result is mapped from a temporary file."""
    if not isinstance(like, np.memmap) or math.prod(shape) * np.dtype(dtype).itemsize <= MEMMAP_THRESHOLD_BYTES:
        result, start = np.empty(shape, dtype), 0
        for chunk in chunks:
            result[start : start + len(chunk)] = chunk
            start += len(chunk)
        return result
    directory = get_cache_directory("scratch")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as file:
            file.writelines(np.ascontiguousarray(chunk, dtype).data for chunk in chunks)
            file.flush()
            return np.memmap(file, np.dtype(dtype), "r", shape=shape)
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}. Set JAXDIGITS_CACHE to move it.") from error
