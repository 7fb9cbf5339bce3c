"""The likeliest values of some variables, with the rest summed out, by branch and bound."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pc_core.algebra.operations import require
from pc_core.algebra.restriction import checked_variables, restricted
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.nodes import Node, Sum, in_order
from pc_core.circuits.properties import scopes_of
from pc_core.circuits.rewriting import Factor, circuit_like, factors, weights_of

DEFAULT_LIMIT = 2**18
_BATCH_ROWS = 512
# A bound must beat the best row by more than rounding, or ties would all be searched.
_ROUNDING = 1e-11


class MarginalMap(NamedTuple):
    """The variables' `values`, in the order asked for, and their `log_prob` given the evidence."""

    values: list[int]
    log_prob: float


@torch.no_grad()
def marginal_map(
    p: Circuit, variables: Iterable[int], *, given: Any = None, limit: int = DEFAULT_LIMIT
) -> MarginalMap:
    """Return the exact answer for discrete variables.

    Args:
        limit: refuse rather than bound more partial assignments than this.
    """
    require("marginal MAP", [p], "monotone")
    asked = checked_variables(p, variables)
    root = restricted(p, asked, given, "marginal MAP", tables=True)
    circuit = circuit_like(root, p, double=True)
    guess = circuit.map(approximate=True)[0]
    best, score = guess.cpu().numpy(), float(circuit.log_prob(guess))
    if not circuit.is_deterministic:
        bound = _Bound(root)
        found, score = _search(bound, best[bound.order].astype(int), score, limit)
        best[bound.order] = found
    return MarginalMap(best[asked].astype(int).tolist(), score)


def _search(
    bound: "_Bound", best: np.ndarray, score: float, limit: int
) -> tuple[np.ndarray, float]:
    """Go depth first, a batch at a time and the most promising batch first."""
    stack, tried = [(np.zeros((1, 0), int), np.zeros(1))], 0
    while stack:
        rows, logs = stack.pop()
        rows = rows[logs > score + _ROUNDING]
        if not len(rows):
            continue
        size = bound.sizes[bound.order[rows.shape[1]]]
        if (tried := tried + len(rows) * size) > limit:
            raise ValueError(
                f"marginal MAP is not settled within the limit of {limit:,} partial assignments; "
                "raise `limit`, or ask for fewer variables"
            )
        rows = np.column_stack([rows.repeat(size, 0), np.tile(np.arange(size), len(rows))])
        logs = bound(rows)
        order = np.argsort(-logs)
        if rows.shape[1] < len(bound.order):
            step = max(1, _BATCH_ROWS // bound.sizes[bound.order[rows.shape[1]]])
            batches = [order[start : start + step] for start in range(0, len(order), step)]
            stack += [(rows[batch], logs[batch]) for batch in reversed(batches)]
        elif logs[order[0]] > score:
            best, score = rows[order[0]], float(logs[order[0]])
    return best, score


class _Step(NamedTuple):
    """A sum, less the `tables` [C, inputs] of a `variable` that each of its terms has as a leaf."""

    node: Node
    weights: Tensor
    terms: list[list[Factor]]
    variable: int | None
    tables: Tensor | None


class _Bound:
    """Bounds the probability of every completion of the first variables in `order`.

    An open variable takes its best value apart in each branch. Where all of a sum's terms have it
    as a leaf, one value must serve them all, which is tighter (Park and Darwiche, 2003).
    """

    def __init__(self, root: Node) -> None:
        nodes = in_order(root)
        self.scopes = scopes_of(root)
        self.leaves = {n: torch.tensor(n.arrays["values"].T) for n in nodes if not n.children}
        self.sizes = {leaf.variables[0]: len(table) for leaf, table in self.leaves.items()}
        self.steps = [self._step(node) for node in nodes if isinstance(node, Sum)]
        from_top = (step.variable for step in reversed(self.steps) if step.variable is not None)
        self.order = list(dict.fromkeys([*from_top, *self.sizes]))
        # What has no assigned variable under it is the same for every row.
        self.open: dict[Node, tuple[Tensor, Tensor]] = {}
        self.open = self._values({})

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        assigned = dict(zip(self.order, torch.from_numpy(rows).T, strict=False))
        values, scale = self._values(assigned)[self.steps[-1].node]
        return (values.log() + scale)[:, 0].numpy()

    def _step(self, node: Node) -> _Step:
        terms = [factors(child) for child in node.children]
        weights = torch.tensor(weights_of(node))
        direct = [{f.node.variables[0]: f for f in term if not f.node.children} for term in terms]
        tables = {
            variable: torch.cat(
                [self.leaves[d[variable].node][:, d[variable].units] for d in direct], 1
            )
            for variable in set(direct[0]).intersection(*direct)
        }
        if not tables:
            return _Step(node, weights, terms, None, None)
        # The variable on which the terms disagree most gains most.
        variable = max(sorted(tables), key=lambda v: float(tables[v].amax(1).sum()))
        rest = [[f for f in term if f.node.variables != (variable,)] for term in terms]
        return _Step(node, weights, rest, variable, tables[variable])

    def _values(self, assigned: dict[int, Tensor]) -> dict[Node, tuple[Tensor, Tensor]]:
        """Return each node's values [B or 1, K] and their log scale [B or 1, 1]."""
        found, changed = dict(self.open), sum(1 << variable for variable in assigned)
        for leaf, table in self.leaves.items():
            if leaf.variables[0] in assigned:
                found[leaf] = table[assigned[leaf.variables[0]]], table.new_zeros(1, 1)
            elif leaf not in found:
                found[leaf] = table.amax(0, keepdim=True), table.new_zeros(1, 1)
        for node, weights, terms, variable, tables in self.steps:
            if node in found and not self.scopes[node] & changed:
                continue
            inputs, top = _inputs(node, terms, found)
            if tables is None:
                values = inputs @ weights.T
            elif variable in assigned:
                values = (inputs * tables[assigned[variable]]) @ weights.T
            else:
                values = ((inputs[:, None] * tables) @ weights.T).amax(1)
            found[node] = _rescaled(values, top)
        return found


def _inputs(
    node: Node, terms: list[list[Factor]], found: dict[Node, tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    products = []
    for child, term in zip(node.children, terms, strict=True):
        values, scale = torch.ones(1, child.width).double(), torch.zeros(1, 1).double()
        for count, (own, units) in enumerate(term, 1):
            values, scale = values * found[own][0][:, units], scale + found[own][1]
            if count % 16 == 0:
                values, scale = _rescaled(values, scale)
        products.append((values, scale))
    if len(products) == 1:
        return products[0]
    rows = max(len(values) for values, _ in products)
    top = torch.stack([scale.expand(rows, 1) for _, scale in products]).amax(0).nan_to_num(neginf=0)
    return torch.cat([values * (scale - top).exp() for values, scale in products], 1), top


def _rescaled(values: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    largest = values.amax(1, keepdim=True)
    return values / largest.where(largest > 0, math.inf), scale + largest.log()
