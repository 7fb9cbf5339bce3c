"""Pruning by flows, and growing (Dang, Liu and Van den Broeck, NeurIPS 2022)."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from pc_core.circuits.circuit import Circuit
from pc_core.circuits.folding import check_parameters
from pc_core.circuits.nodes import GridGaussian, Node, Outer, Product, Sum, in_order
from pc_core.circuits.rewriting import circuit_like, picked, rebuilt, rows_of, sum_of, with_parts
from pc_core.random import numpy_generator

type Units = tuple[int, ...]


def prune(circuit: Circuit, rows: Any, *, edges: float = 0.0, units: float = 0.0) -> Circuit:
    """Return the circuit without the parts that the least of the flow of `rows` goes through.

    Args:
        edges: the share of all nonzero sum weights to set to zero. Each unit keeps its best edge.
        units: the share of each node's units to remove, which makes the circuit faster.
    """
    if not (0 <= edges < 1 and 0 <= units < 1 and edges + units > 0):
        raise ValueError("give `edges` or `units`, a share above 0 and below 1")
    root, flows = circuit.flows(rows)
    through = _unit_flows(root, flows)

    def busiest(node: Node) -> np.ndarray:
        order = np.argsort(-through[node], kind="stable")
        return np.sort(order[: math.ceil((1 - units) * node.width)])

    pruned = circuit_like(_resized(root, busiest, _without_edges(flows, edges)), circuit)
    with torch.no_grad():
        lost = int((pruned.evaluate(rows).sign == 0).sum())
    if lost:
        raise ValueError(f"pruning so much makes {lost:,} of the rows impossible; prune less")
    return pruned


def grow(circuit: Circuit, *, noise: float = 0.3, seed: int | None = 0) -> Circuit:
    """Return the circuit with every unit doubled, and `noise` to let `fit` tell the copies apart.

    Args:
        noise: the deviation of each weight's logarithm, and of each mean in its own deviations.
            With 0, the distribution stays as it is.
    """
    circuit.require("growing", "monotone")
    if not 0 <= noise < math.inf:
        raise ValueError("noise must be at least 0")
    root, random = circuit.root, numpy_generator(seed)

    def shaken(node: Node) -> Node:
        name = next((n for n in ("weights", "values", "mean", "factor") if n in node.arrays), None)
        if name is None:
            return node
        array = node.arrays[name]
        shift = noise * random.standard_normal(array.shape, np.float32)
        if name == "mean":
            return with_parts(node, mean=array + shift * _spread(node))
        moved = array * np.exp(shift)
        return with_parts(node, **{name: moved if name == "factor" else _like(moved, array)})

    doubled = _resized(root, lambda node: np.tile(np.arange(node.width), 2), {})
    return circuit_like(rebuilt(doubled, shaken), circuit)


def _spread(leaf: Node) -> np.ndarray:
    if "scale" in leaf.arrays:
        return np.linalg.norm(leaf.arrays["scale"], axis=2)
    std = np.exp(leaf.arrays["log_std"])
    return std.mean() if isinstance(leaf, GridGaussian) else std


def _like(rows: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Scale the rows to the totals that they had before."""
    totals = rows.sum(1, keepdims=True)
    return rows * (before.sum(1, keepdims=True) / np.where(totals > 0, totals, 1))


def _without_edges(flows: dict[Node, np.ndarray], share: float) -> dict[Node, np.ndarray]:
    """Return each sum's weights."""
    weights = {node: node.arrays["weights"] for node in flows}
    if not share or not flows:
        return weights
    ranked = np.concatenate([flows[node][weights[node] > 0] for node in flows])
    count = int(share * len(ranked))
    least = np.partition(ranked, count)[count]
    for node, own in flows.items():
        best = np.where(own.any(1), own.argmax(1), weights[node].argmax(1))
        kept = ((own >= least) & (own > 0)) | (best[:, None] == np.arange(own.shape[1]))
        weights[node] = weights[node] * kept
    return weights


def _unit_flows(root: Node, flows: dict[Node, np.ndarray]) -> dict[Node, np.ndarray]:
    through: dict[Node, Any] = defaultdict(float, {root: np.ones(1)})
    for node in reversed(in_order(root)):
        shares = [through[node]] * len(node.children)
        if isinstance(node, Sum):
            shares = _by_child(node, flows[node].sum(0))
        elif isinstance(node, Outer):
            grid = through[node].reshape([child.width for child in node.children])
            shares = [grid.swapaxes(0, i).reshape(n, -1).sum(1) for i, n in enumerate(grid.shape)]
        for child, own in zip(node.children, shares, strict=True):
            through[child] = through[child] + own
    return through


def _by_child(node: Node, inputs: np.ndarray) -> list[np.ndarray]:
    return np.split(inputs, np.cumsum([child.width for child in node.children])[:-1], -1)


def _shared(weights: np.ndarray, inputs: Units) -> np.ndarray:
    """Return those columns. The copies of an input share its weight."""
    return weights[:, inputs] / np.bincount(inputs)[list(inputs)].astype(weights.dtype)


def _resized(
    root: Node, choose: Callable[[Node], np.ndarray], weights: Mapping[Node, np.ndarray]
) -> Node:
    """Return the circuit in which sums read the units that `choose` lists, some perhaps twice.

    Args:
        weights: for sums, in place of their own.
    """
    order = in_order(root)
    chosen: dict[Node, Units] = {}
    for node in order:
        if isinstance(node, Outer):
            grid = np.ix_(*(chosen[child] for child in node.children))
            units = np.ravel_multi_index(grid, [child.width for child in node.children]).ravel()
        else:
            units = choose(node)
        chosen[node] = tuple(units.tolist())

    def asked(node: Node, units: Units) -> list[tuple[Node, Units]]:
        if isinstance(node, Product):
            return [(child, units) for child in node.children]
        if isinstance(node, Outer) and units != chosen[node]:
            return [(child, tuple(range(child.width))) for child in node.children]
        return [(child, chosen[child]) for child in node.children]

    wanted: dict[Node, set[Units]] = defaultdict(set, {root: {(0,)}})
    size = 0
    for node in reversed(order):
        row = sum(array[0].size for array in node.arrays.values())
        if isinstance(node, Sum):
            row = sum(len(chosen[child]) for child in node.children)
        for own in wanted[node]:
            check_parameters(size := size + len(own) * row)
            for child, its in asked(node, own):
                wanted[child].add(its)
    new: dict[tuple[Node, Units], Node] = {}
    for node in order:
        for own in wanted[node]:
            units, children = np.array(own), [new[key] for key in asked(node, own)]
            if isinstance(node, Sum):
                blocks = _by_child(node, weights.get(node, node.arrays["weights"])[units])
                blocks = [_shared(b, chosen[c]) for b, c in zip(blocks, node.children, strict=True)]
                used = [i for i, block in enumerate(blocks) if block.any()] or [0]
                matrix = _like(np.hstack([blocks[i] for i in used]), node.arrays["weights"][units])
                new[node, own] = sum_of([children[i] for i in used], matrix)
            elif isinstance(node, Outer):
                whole = Outer(children)
                new[node, own] = whole if own == chosen[node] else picked(whole, units)
            else:
                new[node, own] = Product(children) if children else rows_of(node, units)
    return new[root, (0,)]
