"""`inspect_data`: summary statistics of a dataset, including duplicates and overlap between splits."""

from itertools import combinations
from typing import Any

import numpy as np

from jaxdigits.data.dataset import Dataset
from jaxdigits.data.hashing import combine_hashes, hash_examples_with_shape
from jaxdigits.data.labels import are_class_labels, normalize_class_labels

_MAX_INTEGER_CLASSES = 100  # more distinct integers than this are regression targets, unless most of them repeat


def inspect_data(dataset: Dataset) -> dict[str, Any]:
    """Summarize each split of a dataset, and count the examples that splits have in common.

    Args:
        dataset: The result of `load_data`, or a `Dataset` of arrays.

    Returns:
        A JSON-serializable dict. `["splits"][name]` has the keys `examples`, `shape` (None for images of mixed
        size), `classes` (the example count of each class, or empty without class labels), `fingerprint` and
        `duplicates`. `["overlap"]["train/test"]` counts the test examples that are also training examples.

    Raises:
        UserError: If a numeric column has an invalid cell, or an image cannot be decoded.
    """
    splits, hashes = {}, {}
    for name, split in dataset.splits.items():
        split.validate_columns()
        hashes[name], shape = hash_examples_with_shape(split.x)
        splits[name] = {
            "examples": len(split),
            "shape": list(shape) if shape else None,
            "classes": _count_classes(split.y),
            "fingerprint": combine_hashes(hashes[name], split.y),
            "duplicates": len(split) - len(np.unique(hashes[name])),
        }
    overlap = {f"{a}/{b}": int(np.isin(hashes[b], hashes[a]).sum()) for a, b in combinations(hashes, 2)}
    return {"splits": splits, "overlap": overlap}


def _count_classes(y: np.ndarray | None) -> dict[str, int]:
    if y is None or not are_class_labels(y):
        return {}
    names, counts = np.unique(normalize_class_labels(y), return_counts=True)
    if names.dtype.kind != "U" and len(names) > max(_MAX_INTEGER_CLASSES, len(y) // 2):
        return {}
    return dict(zip(map(str, names.tolist()), counts.tolist(), strict=True))
