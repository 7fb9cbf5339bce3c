"""Cutset networks (Rahman, Kothalkar and Gogate, ECML 2014): decisions above Chow-Liu trees."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pc_core.circuits.circuit import Circuit
from pc_core.circuits.nodes import Indicator, Node, Product, Sum
from pc_core.structures.builder import require_positive
from pc_core.structures.columns import Categories
from pc_core.structures.information import mutual_information, spanning_tree
from pc_core.structures.trees import (
    check_tree_parameters,
    count_tree_parameters,
    counted,
    discrete,
    tree_network,
)

MAX_DEPTH = 64


def cutset_network(
    train: Any,
    *,
    depth: int = 4,
    min_rows: int = 500,
    smoothing: float = 1.0,
    categories: Categories = None,
) -> Circuit:
    """Return a fitted, deterministic circuit: decisions on some columns, and trees for the rest.

    Each decision is on the column that shares the most information with the others.

    Args:
        depth: the most decisions on any path.
        min_rows: a decision must leave this many rows in its second largest branch.
        smoothing: the pseudocount added to each conditional distribution as a whole.
    """
    require_positive(depth=depth, min_rows=min_rows)
    if depth > MAX_DEPTH:
        raise ValueError(f"the limit for depth is {MAX_DEPTH}")
    data = discrete(train, categories, "a cutset network")
    sizes = data.categories.tolist()
    parameter_count = 0

    def network(values: Tensor, columns: list[int], left: int, above: Tensor) -> Node:
        """`above` is the information among these columns in all the rows of the decision above."""
        nonlocal parameter_count
        own = data.categories[columns]
        enough = len(values) >= min_rows or left == depth
        information = mutual_information(values, own) if enough else above
        if left and len(columns) > 1:
            counts = torch.stack(
                [(values == code).sum(0) for code in range(max(2, int(own.max())))]
            )
            allowed = counts.topk(2, 0).values[1] >= min_rows
            if allowed.any():
                place = int(information.sum(1).where(allowed, -np.inf).argmax())
                return decision(values, columns, left, information, place)
        parameter_count += count_tree_parameters(sizes[column] for column in columns)
        check_tree_parameters(parameter_count)
        tree = spanning_tree(information.cpu().numpy())
        return tree_network([(columns[v], columns[p] if p >= 0 else -1) for v, p in tree], sizes)

    def decision(values: Tensor, columns: list[int], left: int, above: Tensor, place: int) -> Node:
        rest = [i for i in range(len(columns)) if i != place]
        others, above, branches = [columns[i] for i in rest], above[rest][:, rest], []
        for code in range(sizes[columns[place]]):
            below = network(values[values[:, place] == code][:, rest], others, left - 1, above)
            branches.append(Product([Indicator(columns[place], code), below]))
        return Sum(branches)

    assert data.values is not None
    root = network(data.values, list(range(len(sizes))), depth, torch.empty(0))
    return counted(root, data, smoothing)
