"""Structures that cut the variables into regions without looking at the data."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pc_core.circuits.circuit import Circuit
from pc_core.circuits.folding import MAX_VARIABLES
from pc_core.circuits.nodes import Node
from pc_core.random import numpy_generator
from pc_core.structures.builder import Builder, Covariance, require_positive
from pc_core.structures.columns import Categories, describe

MAX_PARTITIONS = 2**18


def mixture(
    train: Any,
    latents: int = 32,
    *,
    categories: Categories = None,
    covariance: Covariance = "diagonal",
    seed: int | None = 0,
) -> Circuit:
    """Return an unfitted mixture of `latents` components, each factorised but for `covariance`."""
    builder = Builder(describe(train, categories), latents, covariance=covariance)
    return builder.finish(builder.leaf_region(range(len(builder.categories)), root=True), seed)


def rat_spn(
    train: Any,
    latents: int = 16,
    *,
    depth: int = 3,
    repetitions: int = 8,
    layer: str = "cp",
    categories: Categories = None,
    covariance: Covariance = "diagonal",
    seed: int | None = 0,
) -> Circuit:
    """Return an unfitted mixture of trees that halve the variables at random, `depth` times.

    Peharz et al., "Random sum-product networks", UAI 2019.
    """
    require_positive(depth=depth, repetitions=repetitions)
    builder = Builder(describe(train, categories), latents, layer, covariance)
    count = len(builder.categories)
    _check_partitions(repetitions * count)
    if count == 1:
        return builder.finish(builder.leaf_region([0], root=True), seed)

    def halves(variables: np.ndarray, left: int) -> list[Node]:
        return [
            builder.region([halves(half, left - 1)], root=False)
            if left > 1 and len(half) > 1
            else builder.leaf_region(sorted(half.tolist()), root=False)
            for half in np.array_split(variables, 2)
        ]

    random = numpy_generator(seed)
    partitions = [halves(random.permutation(count), depth) for _ in range(repetitions)]
    return builder.finish(builder.region(partitions, root=True), seed)


def quad_tree(
    shape: Sequence[int],
    categories: Categories = 256,
    latents: int = 32,
    arity: int = 2,
    *,
    layer: str = "cp",
    patch: int = 1,
    covariance: Covariance = "diagonal",
    train: Any = None,
    seed: int | None = 0,
) -> Circuit:
    """Return an unfitted tree over images [C, H, W] that joins neighbouring patches, 2 by 2.

    Args:
        arity: 4 joins them at once; 2 joins them across, and then down.
        patch: the side of a leaf region, which has all the channels.
        train: images that the random start is scaled to.
    """
    if arity not in (2, 4):
        raise ValueError(f"arity must be 2 or 4, not {arity!r}")
    cells = _cells(shape, patch)
    builder = Builder(describe(train, categories, shape), latents, layer, covariance)
    count = len(cells) * len(cells[0])
    grid = [[builder.leaf_region(cell, root=count == 1) for cell in row] for row in cells]
    for down, across in itertools.cycle([(2, 2)] if arity == 4 else [(1, 2), (2, 1)]):
        if len(grid) == len(grid[0]) == 1:
            break
        groups = [
            [
                [node for row in grid[i : i + down] for node in row[j : j + across]]
                for j in range(0, len(grid[0]), across)
            ]
            for i in range(0, len(grid), down)
        ]
        root = len(groups) == len(groups[0]) == 1
        grid = [[g[0] if len(g) == 1 else builder.region([g], root) for g in row] for row in groups]
    return builder.finish(grid[0][0], seed)


def poon_domingos(
    shape: Sequence[int],
    categories: Categories = 256,
    latents: int = 16,
    *,
    patch: int | None = None,
    layer: str = "cp",
    covariance: Covariance = "diagonal",
    train: Any = None,
    seed: int | None = 0,
) -> Circuit:
    """Return an unfitted circuit over images [C, H, W] that cuts each rectangle in every way.

    Poon and Domingos, "Sum-product networks: a new deep architecture", UAI 2011.

    Args:
        patch: the distance between cuts; by default a quarter of the longer side.
        train: images that the random start is scaled to.
    """
    _check_shape(shape)
    cells = _cells(shape, -(-max(shape[-2:]) // 4) if patch is None else patch)
    builder = Builder(describe(train, categories, shape), latents, layer, covariance)
    height, width = len(cells), len(cells[0])
    _check_partitions(height * (height + 1) * width * (width + 1) * (height + width - 2) // 12)

    @functools.cache
    def rectangle(top: int, bottom: int, left: int, right: int) -> Node:
        root = (bottom - top, right - left) == (height, width)
        partitions = [
            (rectangle(top, cut, left, right), rectangle(cut, bottom, left, right))
            for cut in range(top + 1, bottom)
        ] + [
            (rectangle(top, bottom, left, cut), rectangle(top, bottom, cut, right))
            for cut in range(left + 1, right)
        ]
        if not partitions:
            return builder.leaf_region(cells[top][left], root)
        return builder.region(partitions, root)

    return builder.finish(rectangle(0, height, 0, width), seed)


def _check_shape(shape: Sequence[int]) -> None:
    sides = shape if isinstance(shape, Sequence) else ()
    if len(sides) not in (2, 3) or not all(
        isinstance(s, int | np.integer) and s > 0 for s in sides
    ):
        raise ValueError("shape must be (channels, height, width) or (height, width)")
    if np.prod(shape, dtype=float) > MAX_VARIABLES:
        raise ValueError(f"the image has more than the limit of {MAX_VARIABLES:,} values")


def _check_partitions(count: int) -> None:
    if count > MAX_PARTITIONS:
        raise ValueError(
            f"the structure would have {count:,} parts; the limit is {MAX_PARTITIONS:,}"
        )


def _cells(shape: Sequence[int], patch: int) -> list[list[list[int]]]:
    """Return the variables of each patch, in a grid."""
    _check_shape(shape)
    require_positive(patch=patch)
    height, width = shape[-2:]
    variables = np.arange(np.prod(shape)).reshape(-1, height, width)
    return [
        [
            variables[:, i : i + patch, j : j + patch].ravel().tolist()
            for j in range(0, width, patch)
        ]
        for i in range(0, height, patch)
    ]
