"""Mutual information between all pairs of columns, and the tree that keeps the most of it."""

import numpy as np
import torch
from torch import Tensor

from pc_core.circuits.evidence import CONTINUOUS
from pc_core.devices import linear

MAX_BINS = 2**15
# The joint counts of one column with all columns are held at once.
MAX_JOINT_COUNTS = 2**25
_BLOCK_ENTRIES = 2**23
_QUANTILE_ROWS = 4096


def binned(values: Tensor, categories: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Cut continuous columns, and those of more than `bins` categories, into `bins` ranges."""
    coarse = (categories == CONTINUOUS) | (categories > bins)
    if not coarse.any():
        return values, categories
    sample = values[:: max(1, len(values) // _QUANTILE_ROWS)].double()
    steps = torch.arange(1, bins, dtype=torch.float64, device=values.device) / bins
    edges = steps * categories[:, None] - 1e-6
    if (continuous := categories == CONTINUOUS).any():
        edges[continuous] = sample[:, continuous].nanquantile(steps, dim=0).T
    codes = torch.zeros(values.shape, dtype=torch.float32, device=values.device)
    for edge in edges.T:
        codes += values > edge
    return codes.where(coarse & ~values.isnan(), values).float(), categories.where(~coarse, bins)


def mutual_information(codes: Tensor, categories: Tensor) -> Tensor:
    """Return [D, D] in nats, each pair from the rows where both are observed."""
    total = int(categories.sum())
    if total > MAX_BINS:
        raise ValueError(
            f"the columns have {total:,} categories together, and a tree is learnt from at most "
            f"{MAX_BINS:,}; lower `bins`"
        )
    if (joint_counts := total * int(categories.max())) > MAX_JOINT_COUNTS:
        raise ValueError(
            f"a column of {int(categories.max()):,} categories has {joint_counts:,} joint counts "
            f"with all columns; the limit is {MAX_JOINT_COUNTS:,}; lower `bins`"
        )
    owners = torch.repeat_interleave(categories)
    starts = categories.cumsum(0) - categories
    labels = torch.arange(total, device=codes.device) - starts[owners]
    information = torch.zeros(
        len(categories), len(categories), dtype=torch.float64, device=codes.device
    )
    # Blocks of whole columns against all later ones, so that memory stays bounded.
    size = max(1, 4 * _BLOCK_ENTRIES // (total * int(categories.max())))
    size = min(size, max(64, len(categories) // 6))
    by_column = codes.T.contiguous()
    for first in range(0, len(categories), size):
        start, count = int(starts[first]), int(categories[first : first + size].sum())
        joint = torch.zeros(count, total - start, dtype=torch.float64, device=codes.device)
        for block in by_column.split(max(1, _BLOCK_ENTRIES // (total - start)), 1):
            hot = (block[owners[start:]] == labels[start:, None]).float()
            joint += linear(hot[:count], hot)
        found = _from_counts(joint, owners[start:] - first)
        information[first : first + size, first:] = found
    return information.triu(1) + information.triu(1).T


def _from_counts(joint: Tensor, owners: Tensor) -> Tensor:
    def by_column(counts: Tensor, dim: int) -> Tensor:
        own = owners[: counts.shape[dim]]
        shape = list(counts.shape)
        shape[dim] = int(own[-1]) + 1
        return counts.new_zeros(shape).index_add_(dim, own, counts)

    def weighted_log(counts: Tensor) -> Tensor:
        return counts * counts.clamp(min=1).log()

    left, right = by_column(joint, 1), by_column(joint, 0)
    rows = by_column(left, 0)
    both = by_column(by_column(weighted_log(joint), 0), 1)
    apart = by_column(weighted_log(left), 0) + by_column(weighted_log(right), 1)
    return (both - apart + weighted_log(rows)) / rows.clamp(min=1)


def components(linked: np.ndarray) -> np.ndarray:
    """Label each vertex of a symmetric adjacency matrix with the first of its connected group."""
    labels = np.arange(len(linked))
    waiting = (linked & ~np.eye(len(linked), dtype=bool)).any(1)
    while waiting.any():
        first = int(waiting.argmax())
        front = labels == first
        while front.any():
            labels[front], waiting[front] = first, False
            front = linked[front].any(0) & waiting
    return labels


def spanning_tree(weights: np.ndarray) -> list[tuple[int, int]]:
    """Return the heaviest tree as (variable, parent), children first; the root's parent is -1.

    The root is the tree's centre, which makes the circuit shallowest.
    """
    count = len(weights)
    neighbours: list[set[int]] = [set() for _ in range(count)]
    best, nearest = np.full(count, -np.inf), np.zeros(count, int)
    outside, latest = np.ones(count, bool), 0
    for _ in range(count - 1):
        outside[latest], best[latest] = False, -np.inf
        closer = outside & (weights[latest] > best)
        best[closer], nearest[closer] = weights[latest, closer], latest
        latest = int(best.argmax())
        neighbours[latest].add(int(nearest[latest]))
        neighbours[nearest[latest]].add(latest)
    # Peeling leaves in the order that they appear ends at the centre.
    queue = [variable for variable in range(count) if len(neighbours[variable]) <= 1]
    tree = []
    for variable in queue:
        parent = neighbours[variable].pop() if neighbours[variable] else -1
        tree.append((variable, parent))
        if parent >= 0:
            neighbours[parent].remove(variable)
            if len(neighbours[parent]) == 1:
                queue.append(parent)
    return tree
