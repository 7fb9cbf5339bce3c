"""Entropies, divergences and expectations of the normalised distributions, in nats.

Each is a few operations and then an integral. Results are floats, without a gradient.
"""

import cmath
import math
import sys
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from pc_core.algebra import pointwise
from pc_core.algebra.operations import marginal, power, real_number, require
from pc_core.algebra.products import PlannedProduct, log_total
from pc_core.algebra.restriction import checked_variables
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.evidence import CONTINUOUS, UNUSED
from pc_core.circuits.leaves.polynomial import Divergent
from pc_core.circuits.nodes import Node, Polynomial, Sum, Table
from pc_core.circuits.rewriting import circuit_like, product_of, rebuilt, select, with_parts

MAX_ENUMERATED = 2**16
MAX_ORDER = 64
_DETERMINISTIC = "monotone", "deterministic"
# A smaller share of one support outside another cannot be told from rounding.
_LEAST_SHARE = 1e-10


def entropy(p: Circuit) -> float:
    """Return Shannon's entropy of a deterministic circuit."""
    _distributions("entropy", [p], *_DETERMINISTIC)
    both = pointwise.with_logarithm(p.root, weighted=True)
    total, weighted = (log_total(select(both, np.array([unit]))) for unit in (0, 1))
    return total.real - _value(weighted - total)


def cross_entropy(p: Circuit, q: Circuit) -> float:
    """Return -E_p[log q], for a deterministic q that is compatible with p."""
    return _cross_entropy(p, q, "cross entropy")


def kl(p: Circuit, q: Circuit) -> float:
    """Return the Kullback-Leibler divergence of two deterministic, compatible circuits."""
    _distributions("KL divergence", [p, q], *_DETERMINISTIC)
    return max(0.0, _cross_entropy(p, q, "KL divergence") - entropy(p))


def renyi_entropy(p: Circuit, alpha: float) -> float:
    """Return log ∫ p^a / (1 - a). p is deterministic or, if a is natural, structured."""
    _distributions("Rényi entropy", [p])
    if (alpha := _order(alpha)) == 1:
        return entropy(p)
    root = p.root
    if alpha % 1 or (p.is_monotone and p.is_deterministic):
        p.require("Rényi entropy of this order", "monotone", "deterministic")
        try:
            total = log_total(pointwise.raised(root, alpha))
        except Divergent:
            return math.inf
    else:
        p.require("Rényi entropy", "structured-decomposable")
        total = _log_inner(power(p, alpha - 1).root, root, "Rényi entropy")
    return (total.real - alpha * log_total(root).real) / (1 - alpha)


def mutual_information(p: Circuit, these: Iterable[int], those: Iterable[int]) -> float:
    """Return that between two groups of variables.

    Each of the three marginals must be deterministic, or have few enough states to list.
    """
    _distributions("mutual information", [p])
    first, second = checked_variables(p, these), checked_variables(p, those)
    if not set(first).isdisjoint(second):
        raise ValueError("mutual information is between groups that share no variable")
    joint = _marginal_entropy(p, first + second)
    return max(0.0, _marginal_entropy(p, first) + _marginal_entropy(p, second) - joint)


def renyi_divergence(p: Circuit, q: Circuit, alpha: float) -> float:
    """Return log ∫ p^a q^(1 - a) / (a - 1). q is deterministic; so is p, unless a is natural."""
    query = "Rényi divergence"
    if (alpha := _order(alpha)) == 1:
        return kl(p, q)
    _require_alike(query, p, q)
    q.require(query, *_DETERMINISTIC)
    mine, theirs = p.root, q.root
    product = PlannedProduct(power(p, alpha).root, pointwise.raised(theirs, 1 - alpha), query)
    if alpha > 1 and (_sticks_out(mine, theirs, query) or _misses_rows(q, p, query)):
        return math.inf
    try:
        total = complex(product.log_totals()).real
    except Divergent:
        return math.inf
    total -= alpha * log_total(mine).real + (1 - alpha) * log_total(theirs).real
    return max(0.0, total / (alpha - 1))


def itakura_saito(p: Circuit, q: Circuit) -> float:
    """Return Σ (p / q - log(p / q) - 1) over the common support of two deterministic circuits."""
    query = "Itakura-Saito divergence"
    _require_alike(query, p, q)
    require(query, [p, q], *_DETERMINISTIC)
    if (p.categories == CONTINUOUS).any():
        raise ValueError(f"{query} needs discrete variables; its integral is not finite")
    mine, theirs = p.root, q.root
    shift = (log_total(theirs) - log_total(mine)).real
    quotient = _log_inner(mine, pointwise.raised(theirs, -1), query) + shift
    both = pointwise.with_logarithm(mine), pointwise.with_logarithm(theirs)
    logs = PlannedProduct(*both, query).log_totals()
    (count, of_q), (of_p, _) = logs.tolist()
    if count.real == -math.inf:
        return 0.0
    mean = _value(quotient - count) - _value(of_p - count) + _value(of_q - count) - shift - 1
    return _value(count + cmath.log(mean)) if mean > 0 else 0.0


def cauchy_schwarz(p: Circuit, q: Circuit) -> float:
    """Return -log(∫ p q / √(∫ p² ∫ q²)) of two structured, compatible circuits."""
    pp, pq, qq = _inner_products(p, q, "Cauchy-Schwarz divergence")
    return max(0.0, ((pp + qq) / 2 - pq).real)


def squared_loss(p: Circuit, q: Circuit) -> float:
    """Return ∫ (p - q)² of two structured, compatible circuits."""
    pp, pq, qq = map(_value, _inner_products(p, q, "squared loss"))
    return max(0.0, pp - 2 * pq + qq)


def expectation(p: Circuit, function: Circuit) -> float:
    """Return the mean under p of a compatible circuit's own, unnormalised value."""
    require("an expectation", [p, function], "decomposable")
    _distributions("an expectation", [p])
    checked_variables(p, _variables(function))
    root = p.root
    return _value(_log_inner(root, function.root, "an expectation") - log_total(root))


def moment(p: Circuit, orders: Mapping[int, int]) -> float:
    """Return the mean of the product of the variables, each to its power in `orders`."""
    _distributions("a moment", [p])
    if not isinstance(orders, Mapping) or any(
        n not in range(MAX_ORDER + 1) for n in orders.values()
    ):
        raise ValueError(f"orders must map variables to whole numbers from 0 to {MAX_ORDER}")
    powers: list[Node] = []
    for variable in checked_variables(p, orders):
        size, order = int(p.categories[variable]), int(orders[variable])
        if size == CONTINUOUS:
            powers.append(Polynomial(variable, np.eye(order + 1)[order]))
        else:
            powers.append(Table(variable, np.arange(size, dtype=float) ** order))
    return expectation(p, circuit_like(product_of(powers), p, double=True))


def _cross_entropy(p: Circuit, q: Circuit, query: str) -> float:
    _require_alike(query, p, q)
    q.require(query, *_DETERMINISTIC)
    mine, theirs = p.root, q.root
    product = PlannedProduct(mine, pointwise.with_logarithm(theirs), query)
    inside, weighted = product.log_totals()[0].tolist()
    if _falls_short(inside, log_total(mine)) or _misses_rows(q, p, query):
        return math.inf
    return log_total(theirs).real - _value(weighted - inside)


def _misses_rows(q: Circuit, p: Circuit, query: str) -> bool:
    """Whether q is zero on rows where p is not, however small p is there."""
    sizes = q.categories[q.categories > 0].maximum(p.categories[p.categories > 0])
    if not p.is_monotone or not _falls_short(log_total(_level(q.root)), sizes.double().log().sum()):
        return False
    return _sticks_out(_level(p.root), q.root, query)


def _sticks_out(p: Node, q: Node, query: str) -> bool:
    return _falls_short(_log_inner(p, pointwise.raised(q, 0), query), log_total(p))


def _level(root: Node) -> Node:
    """Return a circuit of the same support, in which every nonzero weight is 1."""

    def change(node: Node) -> Node:
        if isinstance(node, Sum | Table):
            return with_parts(node, **{k: (a != 0).astype(float) for k, a in node.arrays.items()})
        arrays = {name: array for name, array in node.arrays.items() if name != "log_scale"}
        return node.restored(node.width, node.children, node.variables, arrays)

    return rebuilt(root, change)


def _falls_short(log_part: complex, log_whole: complex | Tensor) -> bool:
    return log_part.real < complex(log_whole).real - _LEAST_SHARE


def _marginal_entropy(p: Circuit, variables: list[int]) -> float:
    sizes = p.categories[variables].tolist()
    if CONTINUOUS in sizes or math.prod(sizes) > MAX_ENUMERATED:
        own = marginal(p, variables)
        if not (own.is_monotone and own.is_deterministic):
            raise ValueError(
                f"mutual information needs a marginal on {variables} that is deterministic, or "
                f"discrete with at most {MAX_ENUMERATED:,} states"
            )
        return entropy(own)
    rows = torch.full((math.prod(sizes), len(p.categories)), math.nan)
    rows[:, variables] = torch.from_numpy(np.indices(sizes).reshape(len(sizes), -1).T).float()
    with torch.no_grad():
        return float(torch.special.entr(p.log_prob(rows).double().softmax(0)).sum())


def _inner_products(p: Circuit, q: Circuit, query: str) -> list[complex]:
    """Return the logarithms of ∫ p p, ∫ p q and ∫ q q, normalised."""
    _require_alike(query, p, q)
    require(query, [p, q], "structured-decomposable")
    mine, theirs = ((root, log_total(root)) for root in (p.root, q.root))
    pairs = (mine, theirs), (mine, mine), (theirs, theirs)
    pq, pp, qq = (_log_inner(a, b, query) - one - other for (a, one), (b, other) in pairs)
    return [pp, pq, qq]


def _log_inner(a: Node, b: Node, query: str) -> complex:
    return complex(PlannedProduct(a, b, query).log_totals())


def _value(log: complex) -> float:
    size = math.inf if log.real > math.log(sys.float_info.max) else math.exp(log.real)
    return size if math.cos(log.imag) > 0 else -size


def _distributions(query: str, circuits: list[Circuit], *properties: str) -> None:
    require(query, circuits, "decomposable", "smooth", *properties)
    for circuit in circuits:
        circuit.log_partition  # noqa: B018  (it refuses a total that is not positive)


def _require_alike(query: str, p: Circuit, q: Circuit) -> None:
    _distributions(query, [p, q])
    if alone := sorted({*_variables(p)} ^ {*_variables(q)}):
        raise ValueError(f"{query} needs circuits over the same variables; one lacks {alone[0]}")


def _variables(circuit: Circuit) -> list[int]:
    found: list[int] = (circuit.categories != UNUSED).nonzero()[:, 0].tolist()
    return found


def _order(alpha: float) -> float:
    if real_number(alpha, "alpha") <= 0:
        raise ValueError("alpha must be above 0")
    return float(alpha)
