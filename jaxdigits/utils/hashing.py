"""The checksum of checkpoints, manifests and weights."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def compute_sha256(arrays: Mapping[str, np.ndarray], metadata: Any = None) -> str:
    """Hash the JSON `metadata` and the names, dtypes, shapes and values of `arrays`."""
    result = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        result.update(f"{name} {array.dtype.name} {array.shape}".encode())
        result.update(array.tobytes())
    return result.hexdigest()
