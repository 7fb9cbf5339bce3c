"""Operations that make a circuit of others. They act on the unnormalised functions, in float64."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from pc_core.algebra import pointwise
from pc_core.algebra.products import PlannedProduct
from pc_core.algebra.restriction import restricted
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.evidence import CONTINUOUS, UNUSED
from pc_core.circuits.nodes import Sum
from pc_core.circuits.rewriting import circuit_like, select

MAX_NATURAL_POWER = 64


def add(circuits: Iterable[Circuit], weights: Any = None) -> Circuit:
    """Return the weighted sum; by default every weight is 1."""
    terms = list(circuits) if isinstance(circuits, Iterable) else []
    if not terms:
        raise ValueError("a sum needs a list of one or more circuits")
    require("a sum", terms)
    root = Sum([term.root for term in terms], np.ones(len(terms)) if weights is None else weights)
    return circuit_like(root, *terms, double=True)


def multiply(p: Circuit, q: Circuit) -> Circuit:
    """Return the product of two compatible circuits."""
    require("a product", [p, q], "decomposable")
    return circuit_like(PlannedProduct(p.root, q.root, "a product").build(), p, q, double=True)


def power(p: Circuit, exponent: float) -> Circuit:
    """Return p to any power on its support if it is deterministic, or else to a natural power."""
    require("a power", [p])
    exponent = real_number(exponent, "the exponent")
    if p.is_monotone and p.is_deterministic:
        return circuit_like(pointwise.raised(p.root, exponent), p, double=True)
    if exponent < 1 or exponent % 1:
        p.require("a real power", "monotone", "deterministic")
    if exponent > MAX_NATURAL_POWER:
        raise ValueError(f"the limit for a natural power is {MAX_NATURAL_POWER}")
    if exponent > 1:
        p.require("a natural power", "decomposable", "structured-decomposable")
    root = result = p.root
    for _ in range(int(exponent) - 1):
        result = PlannedProduct(result, root, "a natural power").build()
    return circuit_like(result, p, double=True)


def divide(p: Circuit, q: Circuit) -> Circuit:
    """Return p / q on the support of q, which must be deterministic and compatible with p."""
    require("a quotient", [p, q], "decomposable")
    q.require("the divisor in a quotient", "deterministic")
    product = PlannedProduct(p.root, pointwise.raised(q.root, -1), "a quotient")
    return circuit_like(product.build(), p, q, double=True)


def log(p: Circuit) -> Circuit:
    """Return the logarithm of a deterministic circuit on its support, and 0 elsewhere."""
    require("a logarithm", [p], "monotone", "deterministic")
    return circuit_like(select(pointwise.with_logarithm(p.root), np.array([1])), p, double=True)


def exp(p: Circuit) -> Circuit:
    """Return the exponential of a linear circuit: a sum of functions of one variable each."""
    require("an exponential", [p])
    return circuit_like(pointwise.exponential(p.root), p, double=True)


def marginal(p: Circuit, variables: Iterable[int], given: Any = None) -> Circuit:
    """Return the normalised distribution of those variables, given one row of evidence.

    It takes the same rows as p, and ignores the other columns.
    """
    require("a marginal circuit", [p])
    return circuit_like(restricted(p, variables, given, "a marginal circuit"), p, double=True)


def require(query: str, circuits: list[Circuit], *properties: str) -> None:
    """Raise unless all are circuits with the properties, and agree on column names and types."""
    for circuit in circuits:
        if not isinstance(circuit, Circuit):
            raise ValueError(f"{query} takes a Circuit, not {type(circuit).__name__}")
        circuit.require(query, *properties)
    names: dict[int, str] = {}
    continuous: dict[int, bool] = {}
    for circuit in circuits:
        for column, name in enumerate(circuit.column_names or ()):
            if names.setdefault(column, name) != name:
                raise ValueError(
                    f"{query} needs circuits with the same columns in the same order; column "
                    f"{column} is {names[column]!r} in one and {name!r} in another"
                )
        for column, size in enumerate(circuit.categories.tolist()):
            if size != UNUSED and continuous.setdefault(column, not size) != (size == CONTINUOUS):
                raise ValueError(f"variable {column} is discrete in one circuit and not in another")


def real_number(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}")
    return float(value)
