"""What is done with a planned product: it is built, or integrated without being built."""

import functools
import math
import operator
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pc_core.algebra import leaves
from pc_core.algebra.leaves import Parameters, boolean_product, own_parameters
from pc_core.algebra.pairing import ONE, Join, Mix, Pair, Side, plan
from pc_core.circuits.layers import plus
from pc_core.circuits.leaves.polynomial import Divergent, signed_log
from pc_core.circuits.nodes import Node, Sum, Table
from pc_core.circuits.rewriting import (
    bottom_up,
    check_entries,
    product_of,
    select,
    sum_of,
    summed,
    weights_of,
)

# Terms within this many nats of the largest are safe in a plain matrix product.
_SAFE_RANGE = 400
_BLOCK_ENTRIES = 2**22
# Stands for the logarithm of an infinite integral, which a weight of zero must still cancel.
_ENDLESS = 1e100


class PlannedProduct:
    """The products of the units of two decomposable, compatible roots."""

    def __init__(self, a: Node, b: Node, query: str) -> None:
        self.pairs = plan(summed(a), summed(b), query)

    def build(self) -> Node:
        needed = self._needed()
        if not needed[self.pairs[-1]].any():
            raise ValueError("the product is zero everywhere")
        check_entries(sum(_size(pair, needed) for pair in needed))
        nodes: dict[Pair, Node] = {}
        # Where each needed product lies among the units of its pair's node.
        places: dict[Pair, np.ndarray] = {}
        for pair in filter(needed.__contains__, self.pairs):
            mask = needed[pair]
            first, second = mask.nonzero()
            places[pair] = mask.cumsum().reshape(mask.shape) - 1
            if isinstance(pair.a, Node) and pair.b is ONE:
                nodes[pair] = select(pair.a, first)
            elif isinstance(pair.b, Node) and pair.a is ONE:
                nodes[pair] = select(pair.b, second)
            elif isinstance(pair, Join):
                chosen = ((own, places[own][i[first], j[second]]) for own, i, j in pair.parts)
                nodes[pair] = product_of([select(nodes[own], units) for own, units in chosen])
            elif isinstance(pair, Mix):
                inputs, rows, columns = [], [], []
                for own, top, left in _cells(pair):
                    if own in needed:
                        inputs.append(nodes[own])
                        i, j = needed[own].nonzero()
                        rows.append(i + top)
                        columns.append(j + left)
                weights = _entries(pair.a, first, np.concatenate(rows))
                weights *= _entries(pair.b, second, np.concatenate(columns))
                nodes[pair] = sum_of(inputs, weights)
            else:
                assert isinstance(pair.a, Node)
                assert isinstance(pair.b, Node)
                nodes[pair] = leaves.multiplied(pair.a, pair.b, first, second)
        return nodes[self.pairs[-1]]

    def log_totals(self, parameters: Parameters = own_parameters) -> Tensor:
        """Return the complex logarithms [a's units, b's] of the products' integrals.

        A sum's two matrices are applied in turn, so K units cost K³ where the built one has K⁴.
        """
        logs: dict[Pair, Tensor] = {}
        needed = None
        for pair in self.pairs:
            if isinstance(pair, Join):
                parts = [_taken(logs[own], first, second) for own, first, second in pair.parts]
                zero = torch.full(pair.live.shape, -math.inf, dtype=torch.complex128)
                found = functools.reduce(plus, parts) if parts else zero
            elif isinstance(pair, Mix):
                found = _joined([_joined([logs[own] for own in row], 1) for row in pair.grid], 0)
                if isinstance(pair.a, Sum):
                    found = _log_product(parameters(pair.a)["weights"], found)
                if isinstance(pair.b, Sum):
                    found = _log_product(parameters(pair.b)["weights"], found.T).T
            else:
                a, *b = (side for side in (pair.a, pair.b) if isinstance(side, Node))
                found = leaves.log_integrals(a, b[0] if b else None, parameters)
                found = found.reshape(pair.live.shape)
                if (endless := found.real == math.inf).any():
                    needed = needed or self._needed(into_lone=True)
                    if pair in needed and (needed[pair] & endless.numpy()).any():
                        raise Divergent(a.variables[0])
                    found = found.masked_fill(endless, -math.inf)
            logs[pair] = found
        return logs[self.pairs[-1]]

    def _needed(self, into_lone: bool = False) -> dict[Pair, np.ndarray]:
        """Return the products that the root depends on.

        Args:
            into_lone: also look under nodes whose variables the other circuit lacks.
        """
        needed = {self.pairs[-1]: self.pairs[-1].live}
        for pair in reversed(self.pairs):
            if pair not in needed or (ONE in (pair.a, pair.b) and not into_lone):
                continue
            mask = needed[pair]
            if isinstance(pair, Join):
                first, second = mask.nonzero()
                for own, i, j in pair.parts:
                    needed.setdefault(own, np.zeros_like(own.live))[i[first], j[second]] = True
            elif isinstance(pair, Mix):
                if isinstance(pair.a, Sum):
                    mask = boolean_product(pair.a.arrays["weights"].T != 0, mask)
                if isinstance(pair.b, Sum):
                    mask = boolean_product(mask, pair.b.arrays["weights"] != 0)
                for own, top, left in _cells(pair):
                    block = mask[top : top + own.a.width, left : left + own.b.width] & own.live
                    if block.any():
                        needed[own] = block | needed.get(own, False)
        return needed


def log_total(root: Node) -> complex:
    """Return the logarithm of the integral of a smooth, decomposable root.

    Folding it into a `Circuit` for this one row would take several times as long.
    """
    endless: list[int] = []

    def leaf(node: Node) -> np.ndarray:
        if isinstance(node, Table):
            return np.log(node.arrays["values"].sum(1, dtype=float) + 0j)
        logs = leaves.log_integrals(node, None, own_parameters)[:, 0].numpy()
        endless.extend(node.variables[: int((logs.real == math.inf).any())])
        return np.where(logs.real == math.inf, _ENDLESS, logs)

    def product(parts: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        factors: list[np.ndarray] = [logs[units] for logs, units in parts]
        return functools.reduce(operator.add, factors)

    def mix(node: Node, inputs: list[np.ndarray]) -> np.ndarray:
        terms = np.log(weights_of(node) + 0j) + np.concatenate(inputs)
        top = terms.real.max(1, initial=-_ENDLESS)
        return np.asarray(np.log(np.exp(terms - top[:, None]).real.sum(1) + 0j) + top)

    with np.errstate(divide="ignore"):
        found = bottom_up(root, leaf, product, mix)
    if (total := complex(found[0])).real > _ENDLESS / 2:
        raise Divergent(endless[0])
    return total


def _cells(pair: Mix) -> Iterator[tuple[Pair, int, int]]:
    """Yield each pair of terms, and where each starts among its sum's inputs."""
    top = 0
    for row in pair.grid:
        left = 0
        for own in row:
            yield own, top, left
            left += own.b.width
        top += row[0].a.width


def _size(pair: Pair, needed: dict[Pair, np.ndarray]) -> int:
    """Return about how many numbers the pair's node holds."""
    units = int(needed[pair].sum())
    if isinstance(pair, Mix):
        return units * sum(int(needed[own].sum()) for own, *_ in _cells(pair) if own in needed)
    sides = [side for side in (pair.a, pair.b) if isinstance(side, Node)]
    return units * max((sum(a[0].size for a in s.arrays.values()) for s in sides), default=1)


def _entries(side: Side, units: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    if isinstance(side, Sum):
        return weights_of(side)[units[:, None], inputs]
    return (units[:, None] == inputs).astype(float)


def _taken(logs: Tensor, first: np.ndarray, second: np.ndarray) -> Tensor:
    return logs.index_select(0, torch.from_numpy(first)).index_select(1, torch.from_numpy(second))


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _log_product(weights: Tensor, logs: Tensor) -> Tensor:
    """Return log(weights @ exp(logs)), for real weights and complex logarithms."""
    sizes = logs.detach().real
    top = sizes.amax(0).nan_to_num_(neginf=0)
    product = weights @ (logs - top).exp().real
    found = signed_log(product) + top
    if (sizes - top).nan_to_num_(neginf=0).amin() >= -_SAFE_RANGE:
        return found
    # A row that gives no weight to a column's largest term is summed on its own scale.
    doubtful = (product.detach().abs() < math.exp(-_SAFE_RANGE)).nonzero()
    for places in doubtful.split(max(1, _BLOCK_ENTRIES // len(logs))):
        rows, columns = places.T
        terms = plus(signed_log(weights[rows]), logs.T[columns])
        own = terms.detach().real.amax(1).nan_to_num_(neginf=0)
        sums = signed_log((terms - own[:, None]).exp().real.sum(1)) + own
        found = found.index_put((rows, columns), sums)
    return found
