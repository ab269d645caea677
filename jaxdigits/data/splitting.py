"""Seeded, stratified random splitting."""

from collections.abc import Sequence

import numpy as np

from jaxdigits.errors import UserError


def split_indices(y: np.ndarray | None, count: int, fractions: Sequence[float], seed: int) -> list[np.ndarray]:
    """Partition `range(count)` into sorted index arrays: the remainder, then one for each of `fractions`.

    The split is stratified by `y` if given. A subset has `round(fraction * count)` indices, and at least one unless its
    fraction is 0. The remainder keeps an example of every class, even if that makes the subsets smaller.
    """
    if not all(fraction >= 0 for fraction in fractions) or sum(fractions) >= 1:
        raise UserError(f"The held-out fractions must be non-negative and sum to less than 1, got {list(fractions)}.")
    rng = np.random.default_rng(seed)
    classes = np.zeros(count, int) if y is None else np.unique(y, return_inverse=True)[1]
    class_sizes = np.bincount(classes)

    shuffled = rng.permutation(count)
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    rank = np.empty(count, int)  # the position of each example within its shuffled class
    rank[by_class] = np.arange(count) - (np.cumsum(class_sizes) - class_sizes)[classes[by_class]]

    subsets, assigned = [], np.zeros_like(class_sizes)
    for fraction in fractions:
        size = max(1, round(fraction * count)) if fraction else 0
        quotas = _allocate_quotas(size, class_sizes * size / max(count, 1), class_sizes - assigned - 1, rng)
        subsets.append(np.flatnonzero((rank >= assigned[classes]) & (rank < (assigned + quotas)[classes])))
        assigned += quotas
    return [np.flatnonzero(rank >= assigned[classes]), *subsets]


def _allocate_quotas(total: int, ideal: np.ndarray, capacity: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Round `ideal` to integers of at most `capacity` that sum to `total`, by the largest remainder method."""
    quotas = np.minimum(ideal.astype(int), capacity)
    while (deficit := total - quotas.sum()) > 0 and (quotas < capacity).any():
        candidates = rng.permutation(np.flatnonzero(quotas < capacity))
        quotas[candidates[np.argsort((quotas - ideal)[candidates], kind="stable")[:deficit]]] += 1
    return quotas
