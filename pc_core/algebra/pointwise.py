"""Functions that pass through a circuit node by node: powers, logarithms and exponentials."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from pc_core.algebra import leaves
from pc_core.circuits.leaves.polynomial import Curve
from pc_core.circuits.nodes import Node, Polynomial, Sum, Table, in_order
from pc_core.circuits.rewriting import (
    bottom_up,
    check_entries,
    product_of,
    rebuilt,
    select,
    sum_of,
    weights_of,
    with_parts,
)

# Where splits do not matter, longer products are cut up, since n factors cost n² numbers.
_MOST_FACTORS = 16


def raised(root: Node, exponent: float) -> Node:
    """Return a deterministic circuit to that power, on its support."""

    def change(node: Node) -> Node:
        if isinstance(node, Sum):
            return with_parts(node, weights=leaves.power_on_support(weights_of(node), exponent))
        return node if node.children else leaves.raised(node, exponent)

    return rebuilt(root, change)


def with_logarithm(root: Node, weighted: bool = False) -> Node:
    """Return two units for a deterministic, monotone p: S and S log p.

    S is p if `weighted`, and otherwise 1 on its support. Every node is doubled in this way, and a
    product of n factors becomes n + 1 blocks: all S, and then each factor's logarithm in turn.
    """

    def product(parts: list[tuple[Node, np.ndarray]]) -> Node:
        width = len(parts[0][1])
        while weighted and len(parts) > _MOST_FACTORS:
            runs = [parts[i : i + _MOST_FACTORS] for i in range(0, len(parts), _MOST_FACTORS)]
            check_entries(len(parts) * 4 * width**2)
            parts = [
                (mixed(np.eye(width), [product(run)], [width]), np.arange(width)) for run in runs
            ]
        check_entries(2 * len(parts) ** 2 * width)
        blocks = np.arange(len(parts) + 1).repeat(width)
        return product_of(
            [
                select(node, np.tile(units, len(parts) + 1) + node.width // 2 * (blocks == i))
                for i, (node, units) in enumerate(parts, 1)
            ]
        )

    def mixed(weights: np.ndarray, inputs: list[Node], widths: list[int]) -> Node:
        check_entries(2 * len(weights) * sum(node.width for node in inputs))
        support, logarithm = leaves.log_on_support(weights, weighted)
        columns, start = [], 0
        for node, width in zip(inputs, widths, strict=True):
            own = slice(start, start := start + width)
            columns.append(np.vstack([support[:, own], logarithm[:, own]]))
            columns += [np.vstack([0 * support[:, own], support[:, own]])] * (
                node.width // width - 1
            )
        return sum_of(inputs, np.hstack(columns))

    return bottom_up(
        root,
        lambda leaf: leaves.with_logarithm(leaf, weighted),
        product,
        lambda node, inputs: mixed(weights_of(node), inputs, [c.width for c in node.children]),
    )


def exponential(root: Node) -> Node:
    """Return the exponential of a sum of functions of one variable each, as a product."""
    weights: dict[Node, Any] = defaultdict(float, {root: np.ones(1)})
    terms: dict[tuple[int, ...], list[Node]] = defaultdict(list)
    for node in reversed(in_order(root)):
        if isinstance(node, Sum):
            ends = np.cumsum([child.width for child in node.children])
            shares = np.split(weights[node] @ weights_of(node), ends[:-1])
            for child, share in zip(node.children, shares, strict=True):
                weights[child] = weights[child] + share
        elif isinstance(node, Table) or _is_quadratic(node):
            terms[node.variables].append(node)
        else:
            raise ValueError(
                "an exponential needs a circuit that is linear: sums of tables, and of polynomials "
                f"of degree at most 2; this one has {node}"
            )
    return product_of([_exponential(own, [weights[n] for n in own]) for own in terms.values()])


def _is_quadratic(node: Node) -> bool:
    arrays = node.arrays
    plain = isinstance(node, Polynomial) and not arrays["exponent"].any()
    return plain and arrays["coefficients"].shape[1] <= 3


def _exponential(nodes: list[Node], weights: list[np.ndarray]) -> Node:
    variables = nodes[0].variables
    if isinstance(nodes[0], Table):
        total = np.sum([w @ n.arrays["values"] for n, w in zip(nodes, weights, strict=True)], 0)
        if total.max() > np.log(np.finfo(float).max):
            raise ValueError(f"exp({total.max():g}) is too large for float64")
        return leaves.table(variables, np.exp(total)[None])
    centre = leaves.curve_of(nodes[0]).centre[:1]
    exponent = centre.new_zeros(1, 3)
    for node, own in zip(nodes, weights, strict=True):
        coefficients = torch.from_numpy(own) @ leaves.curve_of(node).about(centre).coefficients
        exponent += pad(coefficients, (0, 3 - len(coefficients)))
    return leaves.curve_node(variables, Curve(centre, centre.new_ones(1, 1), exponent))
