"""NumPy helpers for integer tables."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


def to_row_keys(matrix: Array) -> list[bytes]:
    """Return the bytes of each row of `matrix` [N, K], for use as dictionary keys."""
    rows = np.ascontiguousarray(matrix)
    keys: list[Any] = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel().tolist()
    return keys


def find_distinct_rows(matrix: Array) -> tuple[Array, Array]:
    """Number the distinct rows of `matrix` [N, K] in order of first occurrence.

    Returns:
        The index of each distinct row's first occurrence, and the number [N] of each row.
    """
    numbers: dict[bytes, int] = {}
    labels = np.array([numbers.setdefault(k, len(numbers)) for k in to_row_keys(matrix)], np.int32)
    return np.maximum.accumulate(labels).searchsorted(np.arange(len(numbers))), labels


def renumber(codes: Array) -> tuple[Array, Array]:
    """Like `np.unique(codes, return_inverse=True)`, in linear time for small non-negative codes."""
    counts = np.bincount(codes)
    distinct = np.flatnonzero(counts)
    numbers = np.empty(len(counts), np.int32)
    numbers[distinct] = np.arange(len(distinct))
    return distinct, numbers.take(codes)


def intersect_classes(left: Array, right: Array) -> tuple[Array, Array, Array]:
    """Return the coarsest classes that refine two labellings [N] of the same items.

    Returns:
        The left and the right label of each new class, and the new class [N] of each item.
    """
    width = int(right.max()) + 1
    pairs, classes = renumber(left.astype(np.int64) * width + right)
    return pairs // width, pairs % width, classes


def deduplicate_within_rows(codes: Array) -> tuple[Array, Array]:
    """Return the distinct values of each row of `codes` [N, K], and where each entry is in them.

    Returns:
        The values [N, J], padded with each row's largest, and the column [N, K] of each entry.
    """
    order = codes.argsort(axis=1)
    ordered = np.take_along_axis(codes, order, 1)
    ranks = np.zeros(codes.shape, np.int32)
    np.cumsum(ordered[:, 1:] != ordered[:, :-1], axis=1, out=ranks[:, 1:])
    values = ordered[:, -1:].repeat(int(ranks[:, -1].max()) + 1, 1)
    np.put_along_axis(values, ranks, ordered, 1)
    columns = np.empty_like(ranks)
    np.put_along_axis(columns, order, ranks, 1)
    return values, columns


def expand_ranges(starts: Array, sizes: Array) -> Array:
    """Return the concatenation of `range(start, start + size)` for each pair."""
    return np.arange(sizes.sum()) + (starts - (sizes.cumsum() - sizes)).repeat(sizes)


def hash_labels(labels: Array, seed: int) -> Array:
    """Return a pseudo-random 64-bit value for each label, so that sums identify label sets."""
    values = np.random.default_rng(seed).integers(
        2**64, size=int(labels.max()) + 1, dtype=np.uint64
    )
    return values.take(labels)
