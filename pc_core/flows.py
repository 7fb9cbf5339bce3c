"""Probabilistic flow circuits (Sidheekh, Kersting and Natarajan, UAI 2023).

A transform τ over a node gives the density node(τ(x)) |det τ'(x)|. If τ treats the children of
every product apart, it sinks to the leaves, and the circuit stays tractable.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from pc_core.circuits.circuit import Circuit
from pc_core.circuits.nodes import (
    MAX_PIECES,
    Gaussian,
    MultivariateGaussian,
    Node,
    Outer,
    Product,
    SplineGaussian,
    checked_array,
    checked_columns,
)
from pc_core.circuits.properties import Structure, scopes_of
from pc_core.circuits.rewriting import circuit_like, rebuilt, variables_in, with_parts
from pc_core.structures.information import components


class Spline:
    """An increasing linear rational spline of one variable, with straight tails.

    Args:
        inputs: the knots, rising.
        outputs: its values there, rising.
        slopes: its derivatives there; by default those of the neighbouring chords.
    """

    def __init__(self, variable: int, inputs: Any, outputs: Any, slopes: Any = None) -> None:
        self.variables = checked_columns([variable])
        x, y = (checked_array(part, "the knots", 1).astype(float) for part in (inputs, outputs))
        if not 2 <= len(x) == len(y) <= MAX_PIECES // 2 + 1:
            raise ValueError(f"give 2 to {MAX_PIECES // 2 + 1} inputs, and as many outputs")
        ends = np.gradient(y, x) if slopes is None and (np.diff(x) > 0).all() else slopes
        if ends is not None:
            ends = checked_array(ends, "slopes", 1)
        if ends is None or ends.shape != x.shape or min(*np.diff(x), *np.diff(y), *ends) <= 0:
            raise ValueError("a spline's knots must rise, each with a positive slope")
        # Each bin is two pieces; the slope between them makes them reach the next knot.
        roots = np.sqrt(ends)
        middles = 2 * np.diff(y) / np.diff(x) / (roots[:-1] + roots[1:])
        roots = np.insert(roots, np.arange(1, len(x)), middles)
        widths = np.diff(x).repeat(2) / 2
        self._slopes, self._heights = roots**2, widths * roots[:-1] * roots[1:]
        half = len(x) - 1
        self._middle = x[0] + widths[:half].sum(), y[0] + self._heights[:half].sum()

    def _blocks(self) -> list["Spline"]:
        return [self]

    def _applied(self, leaf: Node) -> Node:
        if not isinstance(leaf, Gaussian):
            raise ValueError(f"a spline transforms a Gaussian leaf, not {leaf}")
        log_std = leaf.arrays["log_std"].astype(float)
        return SplineGaussian.restored(
            leaf.width,
            (),
            leaf.variables,
            {
                **leaf.arrays,
                "mean": np.full(leaf.width, self._middle[0]),
                "offset": (self._middle[1] - leaf.arrays["mean"]) / np.exp(log_std),
                "log_heights": np.log(self._heights) - log_std[:, None],
                "log_slopes": np.tile(np.log(self._slopes), (leaf.width, 1)),
            },
        )


class Affine:
    """The invertible map `matrix` @ x + `shift` of some variables."""

    def __init__(self, variables: Iterable[int], matrix: Any, shift: Any = 0.0) -> None:
        self.variables = checked_columns(variables)
        size = len(self.variables)
        self._matrix, offset = checked_array(matrix, "matrix", 2), checked_array(shift, "shift", 1)
        if self._matrix.shape != (size, size) or len(offset) not in (1, size):
            raise ValueError(
                f"{size} variables need a matrix [{size}, {size}] and a shift [{size}]"
            )
        if np.linalg.slogdet(self._matrix).sign == 0:
            raise ValueError("the matrix must be invertible")
        self._shift = np.broadcast_to(offset, size)

    def _blocks(self) -> list["Affine"]:
        """Return the maps of the groups of variables that it mixes."""
        labels = components((self._matrix != 0) | (self._matrix.T != 0))
        groups = [(labels == label).nonzero()[0] for label in np.unique(labels)]
        return [
            Affine(np.array(self.variables)[own], self._matrix[np.ix_(own, own)], self._shift[own])
            for own in groups
        ]

    def _applied(self, leaf: Node) -> Node:
        arrays = leaf.arrays
        if isinstance(leaf, MultivariateGaussian):
            places = [leaf.variables.index(variable) for variable in self.variables]
            inverse, shift = np.eye(len(leaf.variables)), np.zeros(len(leaf.variables))
            inverse[np.ix_(places, places)] = np.linalg.inv(self._matrix)
            shift[places] = self._shift
            mean = (arrays["mean"] - shift) @ inverse.T
            return with_parts(leaf, mean=mean, scale=inverse @ arrays["scale"])
        if not isinstance(leaf, Gaussian | SplineGaussian):
            raise ValueError(f"an affine map transforms Gaussian and spline leaves, not {leaf}")
        scale = self._matrix[0, 0]
        changed = {
            "mean": (arrays["mean"] - self._shift) / scale,
            "log_std": arrays["log_std"] - np.log(abs(scale)),
        }
        if scale < 0 and isinstance(leaf, SplineGaussian):
            changed |= {name: arrays[name][:, ::-1] for name in ("log_heights", "log_slopes")}
            changed["offset"] = -arrays["offset"]
        return with_parts(leaf, **changed)


def transform(node: Node, *maps: Spline | Affine) -> Node:
    """Return the density of x where the maps, applied to x in turn, give a draw from `node`."""
    if not isinstance(node, Node) or not all(isinstance(own, Spline | Affine) for own in maps):
        raise ValueError("transform takes a node, and then Spline and Affine maps")
    structure = Structure(node)
    for name, holds in ("decomposable", structure.decomposable), ("smooth", structure.smooth):
        if not holds:
            raise ValueError(f"a transform needs a node that is {name}, and this one is not")
    scopes = scopes_of(node)
    # Leaves meet the last map first.
    blocks: list[Spline | Affine] = [block for own in reversed(maps) for block in own._blocks()]
    for block in blocks:
        _check(sum(1 << variable for variable in block.variables), scopes)

    def change(leaf: Node) -> Node:
        for block in blocks if leaf.variables else ():
            if block.variables[0] in leaf.variables:
                leaf = block._applied(leaf)
        return leaf

    return rebuilt(node, change)


def _check(mixed: int, scopes: dict[Node, int]) -> None:
    if lacking := variables_in(mixed & ~next(reversed(scopes.values()))):
        raise ValueError(f"the node has no variable {lacking[0]} to transform")
    for node in scopes if mixed.bit_count() > 1 else ():
        if (
            isinstance(node, Product | Outer)
            and sum(bool(scopes[c] & mixed) for c in node.children) > 1
        ):
            raise ValueError(
                f"the transform is not τ-decomposable: it mixes the variables {variables_in(mixed)}"
                ", which a product keeps apart"
            )


def flow_circuit(circuit: Circuit, pieces: int = 16) -> Circuit:
    """Return the same distribution with a spline on each Gaussian leaf, for `fit` to bend."""
    root = circuit.root
    if not any(isinstance(node, Gaussian) for node in scopes_of(root)):
        raise ValueError("a flow circuit is made of one with Gaussian leaves of one variable")

    def change(leaf: Node) -> Node:
        if not isinstance(leaf, Gaussian):
            return leaf
        straight = SplineGaussian(leaf.variables[0], leaf.arrays["mean"], pieces=pieces)
        return with_parts(straight, **leaf.arrays)

    return circuit_like(rebuilt(root, change), circuit)
