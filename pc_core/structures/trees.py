"""Structures along the tree of greatest mutual information (Chow and Liu, 1968)."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from pc_core.circuits.circuit import Circuit
from pc_core.circuits.evidence import CONTINUOUS
from pc_core.circuits.folding import check_limit
from pc_core.circuits.nodes import Node, Product, Sum, Table
from pc_core.structures.builder import Builder, blank, circuit_for, require_positive
from pc_core.structures.column_types import DISCRETE_RULE
from pc_core.structures.columns import Categories, Data, describe
from pc_core.structures.information import binned, mutual_information, spanning_tree

MAX_TREE_PARAMETERS = 2**27
_MOST_STEPS_IF_MISSING = 50


def learn_tree(data: Data, bins: int | None) -> list[tuple[int, int]]:
    codes, categories = data.values, data.categories
    assert codes is not None
    if bins is not None:
        require_positive(bins=bins)
        codes, categories = binned(codes, categories, bins)
    return spanning_tree(mutual_information(codes, categories).cpu().numpy())


def chow_liu(
    train: Any, *, categories: Categories = None, smoothing: float = 1.0, bins: int | None = None
) -> Circuit:
    """Return the likeliest tree-shaped Bayesian network, fitted, as a deterministic circuit.

    Args:
        smoothing: the pseudocount added to each conditional distribution as a whole.
        bins: choose the tree from this many ranges of each column's categories; by default all.
    """
    data = discrete(train, categories, "a Chow-Liu tree")
    return counted(tree_network(learn_tree(data, bins), data.categories.tolist()), data, smoothing)


def discrete(train: Any, categories: Categories, structure: str) -> Data:
    data = describe(train, categories, rule=DISCRETE_RULE)
    if CONTINUOUS in (sizes := data.categories.tolist()):
        index = sizes.index(CONTINUOUS)
        label = index if data.column_names is None else repr(data.column_names[index])
        raise ValueError(
            f"{structure} needs discrete columns, and column {label} is continuous or holds "
            "integers that are not category codes; use `hclt`, recode it from 0, or give "
            "`categories`"
        )
    check_tree_parameters(count_tree_parameters(sizes))
    return data


def count_tree_parameters(sizes: Iterable[int]) -> int:
    """Estimate the size of a `tree_network`: C² indicator entries and C² weights a column."""
    return 2 * sum(size**2 for size in sizes)


def check_tree_parameters(count: int) -> None:
    check_limit("parameters in Chow-Liu trees", count, MAX_TREE_PARAMETERS)


def tree_network(tree: list[tuple[int, int]], sizes: list[int]) -> Node:
    return _along(
        tree,
        lambda variable: Table(variable, np.eye(sizes[variable], dtype=np.float32)),
        lambda node, parent: Sum([node], blank(sizes[parent] if parent >= 0 else 1, node.width)),
    )


def counted(root: Node, data: Data, smoothing: float) -> Circuit:
    """Return a deterministic circuit fitted: in one step, unless values are missing."""
    assert data.values is not None
    circuit = circuit_for(root, data)
    steps = _MOST_STEPS_IF_MISSING if torch.isnan(data.values).any() else 1
    circuit.fit(data.values, epochs=steps, batch_size=None, smoothing=smoothing, progress=False)
    return circuit


def hclt(
    train: Any,
    latents: int = 32,
    *,
    categories: Categories = None,
    bins: int | None = 4,
    seed: int | None = 0,
) -> Circuit:
    """Return an unfitted hidden Chow-Liu tree: a tree of latent variables, each emitting a column.

    Liu and Van den Broeck, "Tractable regularization of probabilistic circuits", NeurIPS 2021.

    Args:
        bins: choose the tree from this many ranges of each column.
    """
    builder = Builder(describe(train, categories), latents)
    if bins is None and CONTINUOUS in builder.categories:
        raise ValueError("continuous columns need `bins`")
    tree = learn_tree(builder.data, bins)
    root = _along(tree, builder.leaf, lambda node, parent: builder.mix([node], root=parent < 0))
    return builder.finish(root, seed)


def _along(
    tree: list[tuple[int, int]], leaf: Callable[[int], Node], send: Callable[[Node, int], Node]
) -> Node:
    """Multiply each variable's leaf by its children's messages, and `send` that to its parent."""
    messages: dict[int, list[Node]] = defaultdict(list)
    for variable, parent in tree:
        messages[parent].append(send(Product([leaf(variable), *messages[variable]]), parent))
    return messages[-1][0]
