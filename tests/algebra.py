"""Random compatible circuits, and their values on every assignment."""

import functools

import numpy as np
import torch

from pc_core import Circuit, Gaussian, Indicator, Outer, Product, Sum, Table
from tests.circuits import density, under

SIZES = [2, 3, 2, 2, 3]
MIXED = [2, 0, 3, 0]


def exact(root):
    return Circuit(root, dtype=torch.float64)


def _tree(scope, random):
    if len(scope) == 1:
        return int(scope[0])
    parts = np.array_split(scope, random.integers(2, min(3, len(scope)) + 1))
    return tuple(_tree(part, random) for part in parts)


def structured(seed, categories, tree=0, signed=False, zeros=False):
    """Return a circuit of mixed widths and shared nodes, on the tree of variables of that seed."""
    random, shape = np.random.default_rng([seed, tree]), np.random.default_rng(tree)

    def numbers(*size):
        values = random.uniform(0.2, 1.5, size)
        if zeros:
            values[..., 1:] *= random.random(values[..., 1:].shape) < 0.7
        return values * np.where(random.random(size) < 0.3, -0.6, 1) if signed else values

    @functools.cache
    def node(part, units):
        if isinstance(part, int) and categories[part]:
            return Table(part, numbers(units, categories[part]))
        if isinstance(part, int):
            return Gaussian(part, random.normal(size=units), random.uniform(0.7, 1.1, units))
        terms = []
        for width in random.integers(1, 4, random.integers(1, 3)).tolist():
            if random.random() < 0.3:
                terms.append(Outer([node(own, int(random.integers(1, 3))) for own in part]))
            else:
                terms.append(Product([node(own, width) for own in part]))
        return Sum(terms, numbers(units, sum(term.width for term in terms)))

    return exact(node(_tree(shape.permutation(len(categories)), shape), 1))


def network(seed, categories, zeros=False):
    """Return an unnormalised, deterministic tree-shaped network whose shape is always the same."""
    random = np.random.default_rng(seed)
    discrete = [v for v, size in enumerate(categories) if size]
    parents = {v: discrete[(i - 1) // 2] for i, v in enumerate(discrete) if i}
    parents |= {v: discrete[v % len(discrete)] for v, size in enumerate(categories) if not size}

    def message(v, units):
        if not categories[v]:
            return Gaussian(v, random.normal(size=units), random.uniform(0.85, 1.0, units))
        below = [message(child, categories[v]) for child in parents if parents[child] == v]
        weights = random.uniform(0.1, 1.5, (units, categories[v]))
        if zeros:
            weights[:, 1:] *= random.random((units, categories[v] - 1)) < 0.7
        return Sum([Product([Indicator(v, range(categories[v])), *below])], weights)

    return exact(message(discrete[0], 1))


@functools.cache
def _grid(categories):
    flat = Product([Table(v, np.ones(c)) if c else Gaussian(v) for v, c in enumerate(categories)])
    points, masses = under(flat, categories, np.full(len(categories), np.nan), nodes=90)
    return points, masses / density(flat, points)[:, 0]


def grid(categories):
    """Return all assignments, or quadrature points, and the volume of each."""
    return _grid(tuple(categories))


def values(circuit, categories):
    """Return the oracle's values of a circuit on the grid."""
    return density(circuit.root, grid(categories)[0])[:, 0]


def distribution(circuit, categories):
    found = values(circuit, categories)
    return found / (found @ grid(categories)[1])


@torch.no_grad()
def computed(circuit, points):
    sign, size = circuit.evaluate(points)
    return (sign * size.exp()).numpy()
