"""Reader for IDX, the format of MNIST: two zero bytes, a type code, the rank, the shape, then the values."""

import math
from pathlib import Path

import numpy as np

from jaxdigits.data.archives import is_compressed, read_bytes, translate_read_errors
from jaxdigits.data.chunking import MEMMAP_THRESHOLD_BYTES
from jaxdigits.errors import UserError, log

_DTYPE_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path) -> np.ndarray:
    """Read an IDX file. A large uncompressed file is memory-mapped."""
    with translate_read_errors(path):
        is_mapped = path.stat().st_size > MEMMAP_THRESHOLD_BYTES and not is_compressed(path)
        content = np.memmap(path, np.uint8, "r") if is_mapped else np.frombuffer(read_bytes(path), np.uint8)
    magic = content[:4].tobytes()
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPE_BY_CODE or not 1 <= magic[3] <= 4:
        raise UserError(f"{path} is not an IDX file: it starts with {magic!r}. If it is gzipped, add the suffix `.gz`.")
    dtype, header_size = np.dtype(_DTYPE_BY_CODE[magic[2]]), 4 + 4 * magic[3]
    shape = tuple(int.from_bytes(content[offset : offset + 4].tobytes()) for offset in range(4, header_size, 4))
    if len(content) != header_size + math.prod(shape) * dtype.itemsize or 0 in shape:
        reason = f"it does not contain the {'x'.join(map(str, shape))} values that its header declares"
        raise UserError(f"{path} is corrupt or truncated: {reason}. Download or copy it again.")
    values = content[header_size:].view(dtype).reshape(shape)
    if values.ndim == 3 and path.name.lower().startswith("emnist"):
        log.warning("EMNIST stores its images transposed, so those of %s are transposed back.", path)
        return values.swapaxes(1, 2)
    return values
