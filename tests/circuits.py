"""Small random circuits, and an oracle that evaluates their nodes naively in float64."""

import functools
import itertools
import math

import numpy as np
import torch

import pc_core
from pc_core import Circuit, Gaussian, Indicator, Outer, Product, Sum, Table


def density(node, points):
    """Return the values [points, width] of a node at complete rows."""

    @functools.cache
    def value(node):
        arrays = {name: np.asarray(array, float) for name, array in node.arrays.items()}
        inputs = [value(child) for child in node.children]
        if isinstance(node, Sum):
            return np.hstack(inputs) @ arrays["weights"].T
        if isinstance(node, Product):
            return np.prod(inputs, 0)
        if isinstance(node, Outer):
            return functools.reduce(
                lambda a, b: np.einsum("ni,nj->nij", a, b).reshape(len(a), -1), inputs
            )
        x = points[:, list(node.variables)]
        if isinstance(node, Table):
            values = np.pad(arrays["values"], [(0, 0), (0, 8)])
            return values[:, x[:, 0].astype(int)].T
        means = arrays["mean"].reshape(node.width, -1)
        return np.stack([normal(x, m, covariance(arrays, k)) for k, m in enumerate(means)], 1)

    return value(node)


def covariance(arrays, unit):
    if "scale" in arrays:
        return arrays["scale"][unit] @ arrays["scale"][unit].T
    diagonal = np.diag(np.exp(2 * np.atleast_1d(arrays["log_std"][unit])))
    factor = arrays["factor"][unit] if "factor" in arrays else np.zeros((len(diagonal), 1))
    return diagonal + factor @ factor.T


def normal(x, mean, matrix):
    distances = np.einsum("ni,ij,nj->n", x - mean, np.linalg.inv(matrix), x - mean)
    return np.exp(-distances / 2) / math.sqrt(np.linalg.det(2 * math.pi * matrix))


def under(root, categories, row, soft=None, noise=None, lower=None, upper=None, nodes=120):
    """Return the points that one row's evidence allows, and the unnormalised mass of each.

    Continuous variables are integrated by Gauss-Legendre quadrature.
    """
    axes = []
    for v, count in enumerate(categories):
        low = -9.0 if lower is None or np.isnan(lower[v]) else lower[v]
        high = 9.0 if upper is None or np.isnan(upper[v]) else upper[v]
        noisy = noise is not None and noise[v] > 0 and not np.isnan(row[v])
        if not np.isnan(row[v]) and not noisy:
            points, weights = np.array([row[v]]), np.ones(1)
        elif count:
            points, weights = np.arange(count, dtype=float), np.ones(count)
        else:
            points, weights = np.polynomial.legendre.leggauss(nodes)
            points, weights = low + (points + 1) * (high - low) / 2, weights * (high - low) / 2
        if noisy:
            weights = weights * normal(points[:, None], row[v], np.array([[noise[v] ** 2]]))
        if count and soft is not None:
            weights = weights * soft[v, points.astype(int)]
        axes.append((points, weights * (low <= points) * (points <= high)))
    points = np.array(list(itertools.product(*(axis[0] for axis in axes))))
    weights = functools.reduce(np.multiply.outer, (axis[1] for axis in axes)).ravel()
    return points, weights * density(root, points)[:, 0]


def total(root, categories):
    return under(root, categories, np.full(len(categories), np.nan))[1].sum()


def random_dag(seed, categories, width=3, signed=False, zeros=False):
    """Return a smooth, decomposable, unnormalised root with shared nodes of several widths."""
    random = np.random.default_rng(seed)
    made = {}

    def numbers(*shape):
        values = random.uniform(0.1, 1.5, shape)
        if zeros:
            values[..., 1:] *= random.random(values[..., 1:].shape) < 0.6
        return values * np.where(random.random(shape) < 0.2, -0.3, 1) if signed else values

    def leaf(variable, units):
        if not categories[variable]:
            return Gaussian(variable, random.normal(size=units), random.uniform(0.6, 1.1, units))
        return Table(variable, numbers(units, categories[variable]))

    def product(scope, units):
        if len(scope) == 1:
            return leaf(scope[0], units)
        pieces = np.array_split(random.permutation(scope), random.integers(2, len(scope) + 1))
        scopes = [tuple(sorted(piece.tolist())) for piece in pieces]
        if len(scopes) <= 3 and random.random() < 0.3:
            return Outer([node(part, int(random.integers(1, width + 1))) for part in scopes])
        return Product([node(part, units) for part in scopes])

    def node(scope, units):
        if (scope, units) not in made or random.random() < 0.4:
            if len(scope) == 1 and random.random() < 0.6:
                made[scope, units] = leaf(scope[0], units)
            else:
                children = [product(scope, int(k)) for k in random.integers(1, width + 1, 2)]
                children = children[: random.integers(1, 3)]
                made[scope, units] = Sum(children, numbers(units, sum(c.width for c in children)))
        return made[scope, units]

    return node(tuple(range(len(categories))), 1)


def random_decision_tree(seed, categories):
    """Return a deterministic root: each sum branches on a variable, chosen anew in each branch."""
    random = np.random.default_rng(seed)

    def node(scope):
        discrete = [v for v in scope if categories[v]]
        if not discrete:
            return Product([Gaussian(v, random.normal(), random.uniform(0.5, 1.1)) for v in scope])
        v = int(random.choice(discrete))
        rest = [other for other in scope if other != v]
        branches = [
            Product([Indicator(v, value), *([node(rest)] if rest else [])])
            for value in range(categories[v])
        ]
        return Sum(branches, random.uniform(0.1, 1, len(branches)))

    return node(list(range(len(categories))))


def random_rows(seed, categories, count, missing=0.0):
    random = np.random.default_rng(seed)
    columns = [random.integers(0, c, count) if c else random.normal(size=count) for c in categories]
    rows = np.stack(columns, 1).astype(float)
    rows[random.random(rows.shape) < missing] = np.nan
    return rows


def hand_built(categories, **options):
    return Circuit(random_dag(4, categories, **options), dtype=torch.float64)


def _table(categories):
    return random_rows(0, categories, 60)


DISCRETE = [2, 3, 2, 2, 3, 2]
MIXED = [0, 3, 0, 2]
_STRUCTURES = {
    "scalar dag": lambda c: hand_built(c, width=1),
    "vector dag": hand_built,
    "dag with zeros": lambda c: hand_built(c, zeros=True),
    "decision tree": lambda c: Circuit(random_decision_tree(0, c), dtype=torch.float64),
    "mixture": lambda c: pc_core.mixture(_table(c), 3),
    "hclt": lambda c: pc_core.hclt(_table(c), 3),
    "rat": lambda c: pc_core.rat_spn(_table(c), 2, depth=2, repetitions=2),
    "rat tucker": lambda c: pc_core.rat_spn(_table(c), 2, depth=3, repetitions=2, layer="tucker"),
    "quad": lambda c: pc_core.quad_tree((1, 2, len(c) // 2), c, 3),
    "quad 4 tucker": lambda c: pc_core.quad_tree((2, len(c) // 2), c, 2, 4, layer="tucker"),
    "poon-domingos": lambda c: pc_core.poon_domingos((1, 2, len(c) // 2), c, 2, patch=1),
}
BUILDERS = {
    **{name: functools.partial(build, DISCRETE) for name, build in _STRUCTURES.items()},
    **{f"{name}, mixed": functools.partial(build, MIXED) for name, build in _STRUCTURES.items()},
    "chow-liu": lambda: pc_core.chow_liu(_table(DISCRETE)),
    "normalised scalar dag": lambda: normalised(hand_built(DISCRETE, width=1)),
    "hmm": lambda: pc_core.HMM.random(3, 3, seed=0).to_circuit(5),
    "full covariance": lambda: correlated("full"),
    "low rank": lambda: correlated(1),
}
MULTIVARIATE = ["full covariance", "low rank"]


def normalised(circuit):
    circuit.fit(_table(DISCRETE), epochs=1, progress=False)
    return circuit


def correlated(kind):
    circuit = pc_core.mixture(
        0.7 * _table(MIXED) * [1, 0, 1, 0], 2, categories=MIXED, covariance=kind
    )
    for name, parameter in circuit.named_parameters():
        if name.endswith("scale"):
            parameter.data[..., 1, 0] = torch.tensor([0.5, -0.3])
    return circuit


def build(name, dtype=torch.float64):
    """Return a circuit, its root and its columns' categories."""
    circuit = BUILDERS[name]().to(dtype)
    return circuit, circuit.root, circuit.categories.tolist()
