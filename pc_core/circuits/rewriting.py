"""Ways to read and rebuild a graph of nodes, shared by all that makes one circuit from another."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pc_core.circuits.circuit import Circuit
from pc_core.circuits.folding import check_limit
from pc_core.circuits.nodes import GridGaussian, Node, Outer, Product, Sum, in_order

MAX_ENTRIES = 2**28


class Factor(NamedTuple):
    """A sum or a leaf, and the unit of it that each unit of a product takes."""

    node: Node
    units: np.ndarray


def factors(node: Node) -> list[Factor]:
    """Return the sums and leaves that `node` multiplies, through any nested products."""
    found, stack = [], [Factor(node, np.arange(node.width))]
    while stack:
        node, units = stack.pop()
        if isinstance(node, Product):
            stack += [Factor(child, units) for child in reversed(node.children)]
        elif isinstance(node, Outer):
            for child in reversed(node.children):
                units, own = np.divmod(units, child.width)
                stack.append(Factor(child, own))
        else:
            found.append(Factor(node, units))
    return found


def summed(root: Node) -> Node:
    """Return the same function with a sum on top."""
    return root if isinstance(root, Sum) else sum_of([root], np.eye(root.width))


def sum_of(children: Sequence[Node], weights: np.ndarray) -> Node:
    return Sum.restored(len(weights), tuple(children), (), {"weights": weights})


def product_of(children: Sequence[Node]) -> Node:
    if len(children) == 1:
        return children[0]
    return Product.restored(children[0].width, tuple(children), (), {})


def weights_of(node: Node) -> np.ndarray:
    return node.arrays["weights"].astype(np.float64, copy=False)


def with_parts(node: Node, children: Sequence[Node] = (), /, **arrays: np.ndarray) -> Node:
    """Return a node like this one, with other children or some other arrays."""
    width = len(next(iter(arrays.values()))) if arrays else node.width
    own = tuple(children) or node.children
    return type(node).restored(width, own, node.variables, {**node.arrays, **arrays})


def select(node: Node, units: np.ndarray) -> Node:
    """Return those units of a sum or a leaf: by copying its rows or, if smaller, by a 0/1 sum."""
    if len(units) == node.width and (units == np.arange(node.width)).all():
        return node
    row = sum(array[0].size for array in node.arrays.values())
    copied, chosen = len(units) * row, (len(units) + row) * node.width
    check_entries(min(copied, chosen))
    return rows_of(node, units) if copied <= chosen else picked(node, units)


def rows_of(node: Node, units: np.ndarray) -> Node:
    shared = ("log_std", "mixing") if isinstance(node, GridGaussian) else ()
    return with_parts(node, **{k: a[units] for k, a in node.arrays.items() if k not in shared})


def picked(node: Node, units: np.ndarray) -> Node:
    return sum_of([node], (units[:, None] == np.arange(node.width)).astype(float))


def rebuilt(root: Node, change: Callable[[Node], Node]) -> Node:
    """Return the graph after `change` has met each node, with its children already changed."""
    new: dict[Node, Node] = {}
    for node in in_order(root):
        children = [new[child] for child in node.children]
        new[node] = change(with_parts(node, children) if children else node)
    return new[root]


def bottom_up[T](
    root: Node,
    leaf: Callable[[Node], T],
    product: Callable[[list[tuple[T, np.ndarray]]], T],
    mix: Callable[[Node, list[T]], T],
) -> T:
    """Compute something of each leaf, product and sum in turn, and return the root's.

    Args:
        product: is given each factor's result and `units`. Every input of a sum is a product.
    """
    root = summed(root)
    # By node, and by whether it is taken as a product.
    found: dict[tuple[Node, bool], T] = {}
    for node in in_order(root):
        if isinstance(node, Sum):
            for child in node.children:
                if (child, True) not in found:
                    parts = [(found[own, False], units) for own, units in factors(child)]
                    found[child, True] = product(parts)
            found[node, False] = mix(node, [found[child, True] for child in node.children])
        elif not node.children:
            found[node, False] = leaf(node)
    return found[root, False]


def variables_in(scope: int) -> list[int]:
    return [variable for variable, bit in enumerate(bin(scope)[:1:-1]) if bit == "1"]


def check_entries(count: int) -> None:
    check_limit("numbers", count, MAX_ENTRIES)


def circuit_like(root: Node, *sources: Circuit, double: bool = False) -> Circuit:
    """Return a circuit with the columns of the widest source, on the device of the first."""
    widest = max(sources, key=lambda source: (len(source.categories), bool(source.column_names)))
    parameters = [next(source.parameters()) for source in sources]
    double = double or any(parameter.dtype == torch.float64 for parameter in parameters)
    dtype = torch.float64 if double else torch.float32
    circuit = Circuit(root, shape=widest.shape, dtype=dtype, column_names=widest.column_names)
    return circuit.to(parameters[0].device)
