"""From nodes to layers, and back."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch

from pc_core.circuits.evidence import CONTINUOUS, UNUSED
from pc_core.circuits.layers import Children, InnerLayer, Layer, OuterLayer, ProductLayer, SumLayer
from pc_core.circuits.leaves import LEAF_LAYERS, LeafLayer
from pc_core.circuits.nodes import Determinantal, Node, Outer, Product, Sum, Table, in_order

MAX_PARAMETERS = 2**31
MAX_UNITS = 2**28
MAX_VARIABLES = 2**24
# More factors than this, each of them possibly small, are multiplied in logarithms.
_MAX_PLAIN_FACTORS = 4


def fold(root: Node, dtype: torch.dtype) -> tuple[list[Layer], list[int]]:
    """Return the layers, leaves first and the root last, and each column's categories."""
    if not isinstance(root, Node):
        raise ValueError(f"a circuit is made of a node, not {type(root).__name__}")
    if root.width != 1:
        raise ValueError(f"the root must have one unit, not {root.width}; put a Sum on top")
    nodes = in_order(root)
    _check_size(nodes)
    categories = _categories(nodes)
    groups = _grouped(in_order(_regular(nodes, categories)))
    layers: list[Layer] = []
    # For each node: its layer if it is a leaf, and its fold there or else its number.
    places: dict[Node, tuple[int | None, int]] = {}
    first = 0
    for group in groups:
        if group[0].children:
            layers.append(_inner_layer(group, first, places, dtype))
            places.update((node, (None, first + i)) for i, node in enumerate(group))
        else:
            places.update((node, (len(layers), i)) for i, node in enumerate(group))
            layers.append(LEAF_LAYERS[group[0].kind](group, first, dtype))
        first += len(group)
    return layers, categories


def unfold(layers: Iterable[Layer], copy: bool) -> Node:
    """Return the root of nodes with the layers' parameters, or else views of them."""
    return numbered_nodes(layers, copy)[-1]


def numbered_nodes(layers: Iterable[Any], copy: bool) -> list[Node]:
    """Return all the nodes that `unfold` makes, each at its number."""
    layers = list(layers)
    nodes: list[Node] = []
    for layer in layers:
        arrays = {k: t.detach().to("cpu", copy=copy).numpy() for k, t in layer.arrays().items()}
        links = links_of(layer, layers).tolist()
        for i, linked in enumerate(links):
            children = tuple(nodes[j] for j in linked) if isinstance(layer, InnerLayer) else ()
            if isinstance(layer, ProductLayer) and len(children) == 1:
                nodes.append(children[0])
                continue
            own = {name: array[i] for name, array in arrays.items()}
            variables = () if children else tuple(linked)
            nodes.append(layer.node_type.restored(layer.width, children, variables, own))
    return nodes


def links_of(layer: Layer, layers: list[Layer]) -> np.ndarray:
    """Return the numbers [F, n] of each node's children, or of each leaf's variables."""
    if isinstance(layer, LeafLayer):
        return layer.variables.cpu().numpy()
    assert isinstance(layer, InnerLayer)
    offsets = [0 if part.leaf is None else layers[part.leaf].first for part in layer.inputs]
    return np.hstack([p.nodes + offset for p, offset in zip(layer.inputs, offsets, strict=True)])


def check_parameters(count: int) -> None:
    check_limit("parameters", count, MAX_PARAMETERS)


def check_limit(name: str, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"the circuit would have {size:,} {name}; the limit is {limit:,}")


def _check_size(nodes: list[Node]) -> None:
    check_parameters(sum(array.size for node in nodes for array in node.arrays.values()))
    check_limit("units", sum(node.width for node in nodes), MAX_UNITS)
    check_limit("columns", 1 + max(max(n.variables, default=0) for n in nodes), MAX_VARIABLES)


def _categories(nodes: list[Node]) -> list[int]:
    found: dict[int, int] = {}
    for node in nodes:
        count = 2 if isinstance(node, Determinantal) else CONTINUOUS
        if isinstance(node, Table):
            count = node.arrays["values"].shape[1]
        for variable in node.variables:
            before = found.get(variable, count)
            if (before == CONTINUOUS) != (count == CONTINUOUS):
                raise ValueError(f"variable {variable} has both discrete and continuous leaves")
            found[variable] = max(before, count)
    return [found.get(variable, UNUSED) for variable in range(max(found) + 1)]


def _regular(nodes: list[Node], categories: list[int]) -> Node:
    """Return the same circuit with tables of full length, and a product above every leaf."""
    new: dict[Node, Node] = {}
    wrappers: dict[Node, Node] = {}

    def stored(node: Node) -> Node:
        if not node.children and node not in wrappers:
            wrappers[node] = Product.restored(node.width, (node,), (), {})
        return wrappers.get(node, node)

    for node in nodes:
        children = tuple(new[child] for child in node.children)
        if isinstance(node, Table):
            values = node.arrays["values"]
            lacking = categories[node.variables[0]] - values.shape[1]
            padded = lacking and Table(node.variables[0], np.pad(values, [(0, 0), (0, lacking)]))
            new[node] = padded or node
        elif not children:
            new[node] = node
        elif isinstance(node, Sum):
            new[node] = Sum.restored(node.width, tuple(map(stored, children)), (), node.arrays)
        elif isinstance(node, Outer) and node.width > 1:
            new[node] = Outer.restored(node.width, tuple(map(stored, children)), (), {})
        else:
            new[node] = Product.restored(node.width, children, (), {})
    return stored(new[nodes[-1]])


def _grouped(nodes: list[Node]) -> list[list[Node]]:
    """Group nodes of one height whose children are alike; this sorts each product's children."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    heights: dict[Node, int] = {}
    # A leaf's group; -1 for other nodes.
    sources: dict[Node, int] = {}
    leaf_groups: dict[Hashable, int] = {}
    for node in nodes:
        heights[node] = 1 + max(map(heights.__getitem__, node.children), default=-1)
        shape: Any
        if not node.children:
            shape = tuple(array.shape for array in node.arrays.values())
            sources[node] = leaf_groups.setdefault((node.kind, shape), len(leaf_groups))
        elif isinstance(node, Product):
            node.children = tuple(sorted(node.children, key=sources.__getitem__, reverse=True))
            shape, sources[node] = tuple(map(sources.__getitem__, node.children)), -1
        else:
            shape, sources[node] = tuple(child.width for child in node.children), -1
        groups[node.kind, heights[node], node.width, shape].append(node)
    return sorted(groups.values(), key=lambda group: heights[group[0]])


def _inner_layer(
    nodes: list[Node], first: int, places: dict[Node, tuple[int | None, int]], dtype: torch.dtype
) -> InnerLayer:
    example = nodes[0]
    numbers = np.array([[places[child][1] for child in node.children] for node in nodes])
    inputs, start = [], 0
    for (leaf, width), run in itertools.groupby((places[c][0], c.width) for c in example.children):
        stop = start + len(list(run))
        inputs.append(Children(leaf, width, numbers[:, start:stop]))
        start = stop
    if isinstance(example, Sum):
        return SumLayer(nodes, first, inputs, dtype)
    if isinstance(example, Outer):
        return OuterLayer(nodes, first, inputs)
    layer = ProductLayer(nodes, first, inputs)
    layer.in_logs = (
        example.width == 1
        or len(example.children) > _MAX_PLAIN_FACTORS
        or any(not child.children and not isinstance(child, Table) for child in example.children)
    )
    layer.checks_inputs = any(
        isinstance(child, Product | Outer) for node in nodes for child in node.children
    )
    return layer
