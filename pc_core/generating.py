"""Probabilistic generating circuits (Zhang, Juba and Van den Broeck, ICML 2021)."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pc_core.algebra.polynomials import expand
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.evidence import UNUSED, Evidence
from pc_core.circuits.leaves import DeterminantalLayer
from pc_core.circuits.nodes import (
    Determinantal,
    Indicator,
    Node,
    Product,
    Sum,
    Table,
    checked_array,
    checked_columns,
    in_order,
)
from pc_core.circuits.properties import scopes_of
from pc_core.circuits.queries import require_possible
from pc_core.circuits.rewriting import (
    check_entries,
    circuit_like,
    product_of,
    rebuilt,
    variables_in,
    with_parts,
)
from pc_core.models import CircuitModel

_BLOCK_ENTRIES = 2**24
# What cancellation may leave of a coefficient, as a share of the sizes of its terms.
_ROUNDING = 1e-12


class DPP(Circuit):
    """The determinantal point process of the kernel L [d, d], as a circuit over d binary columns.

    >>> DPP([[1, 1], [1, 2]]).log_prob([[1, 1], [None, 1]]).exp().detach()
    tensor([0.2000, 0.6000], dtype=torch.float64)
    """

    def __init__(self, kernel: Any, *, dtype: torch.dtype = torch.float64) -> None:
        matrix = checked_array(kernel, "the kernel", 2)
        super().__init__(Determinantal(range(len(matrix)), matrix), dtype=dtype)

    @property
    def kernel(self) -> Tensor:
        """L, as it now stands."""
        leaves = self.layers[0]
        assert isinstance(leaves, DeterminantalLayer)
        return self.guard_result(leaves.kernels()[0, 0].detach(), "`kernel`")


class GeneratingCircuit(CircuitModel):
    """The distribution of binary variables whose generating polynomial g(z) a circuit computes.

    The coefficient of a product of some z's is the probability that just those variables are 1.
    `Table(v, [a, b])` stands for a + b z_v. A smooth, decomposable circuit over binary variables is
    therefore its own generating circuit. Here, sums need not be smooth, and products need not be
    decomposable if the whole is multilinear.
    """

    kind = "generating circuit"

    def __init__(self, polynomial: Node | Circuit) -> None:
        super().__init__()
        given = polynomial
        circuit = given if isinstance(given, Circuit) else Circuit(given, dtype=torch.float64)
        for column, size in enumerate(circuit.categories.tolist()):
            if size not in (UNUSED, 2):
                raise ValueError(
                    f"a generating circuit needs binary variables, and {column} is not"
                )
        root, columns = circuit.root, len(circuit.categories)
        root = _smoothed(root, columns) if circuit.is_decomposable else _covering(root, columns)
        self.base = circuit_like(root, circuit)
        self.base.metadata = dict(circuit.metadata)
        if not circuit.is_decomposable:
            self._require_multilinear()

    @classmethod
    def from_terms(cls, terms: Mapping[Iterable[int], float]) -> Self:
        """Return that of a polynomial written out: {(0, 2): 0.3, (): 0.7} is 0.3 z_0 z_2 + 0.7."""
        if not isinstance(terms, Mapping) or not any(key != () for key in terms):
            raise ValueError("terms map tuples of variables to numbers, such as {(0, 2): 0.3}")
        sets = [set(checked_columns(key)) if key != () else set() for key in terms]
        variables = sorted(set().union(*sets))
        check_entries(2 * len(variables) * len(sets))
        monomials = Product([Indicator(v, [v in own for own in sets]) for v in variables])
        return cls(Sum([monomials], list(terms.values())))

    def forward(self, x: Any) -> Tensor:
        return self.log_prob(x)

    def log_prob(self, x: Any, given: Any = None) -> Tensor:
        """Return log p(x) or log p(x | given) for each row, with what is missing summed out."""
        if self.base.is_decomposable:
            return self.base.log_prob(x, given)
        columns = self.base.columns
        if isinstance(x, Evidence) or isinstance(given, Evidence):
            self.base.require("an `Evidence`", "decomposable")
        condition = columns.nothing() if given is None else columns.read(given)
        batch, below = columns.both(columns.read(x), condition), self._logs(condition.values)
        require_possible(below)
        assert batch.log_factor is not None
        logs = self._logs(batch.values) + batch.log_factor - below
        query = "`log_prob` of a generating circuit that is not decomposable"
        return self.base.guard_result(logs, query, x, given)

    def polynomial(self, z: Any) -> Tensor:
        """Return the unnormalised g(z) [N] at real points [N, D]."""
        points = torch.atleast_2d(self.base.columns.align(z, "z")).detach().cpu().double()
        if points.shape[1:] != self.base.categories.shape:
            raise ValueError(f"z must have shape [N, {len(self.base.categories)}]")
        values = _expanded(self.base.root, points[..., None], 0)[:, 0]
        return self.base.guard_result(values.to(self.base.categories.device), "`polynomial`", z)

    def to_circuit(self) -> Circuit:
        """Return the distribution as a circuit that shares the parameters, for other queries."""
        self.base.require("a plain circuit of a generating one", "decomposable")
        return self.base

    def fit(self, train: Any, valid: Any = None, **options: Any) -> list[float]:
        """Fit by Adam, with the options and the result of `Circuit.fit`."""
        return self.base.fit(train, valid, **{"method": "adam", **options})

    def _logs(self, rows: Tensor) -> Tensor:
        """With z = t for a 1, 0 for a 0 and 1 for a gap, the probability leads g's powers of t."""
        values, root = rows.detach().cpu().double(), self.base.root
        points = torch.stack([values.isnan(), values == 1], 2).double()
        ones = (values == 1).sum(1, keepdim=True)
        found, sizes = (
            _expanded(own, points, int(ones.max()) if len(ones) else 0).gather(1, ones)[:, 0]
            for own in (root, _unsigned(root))
        )
        if (negative := (found < -_ROUNDING * sizes).nonzero()).numel():
            raise ValueError(
                f"row {int(negative[0])} has a negative value, so it is no probability"
            )
        return found.clamp(min=0).log().to(rows.device)

    def _require_multilinear(self) -> None:
        """A second derivative that is zero at a random point is zero everywhere, almost surely."""
        root, count = self.base.root, len(self.base.categories)
        place = torch.from_numpy(np.random.default_rng(0).uniform(0.5, 1.5, count))
        check_entries(2 * count**2)
        points = torch.stack([place.expand(count, -1), torch.eye(count).double()], 2)
        found, sizes = (_expanded(own, points, 2)[:, 2] for own in (root, _unsigned(root)))
        rounding = max(_ROUNDING, 100 * torch.finfo(next(self.parameters()).dtype).eps)
        if (curved := (found.abs() > rounding * sizes).nonzero()).numel():
            raise ValueError(
                f"a generating polynomial must be multilinear, and this one has z_{int(curved[0])}²"
            )


def _expanded(root: Node, points: Tensor, degree: int) -> Tensor:
    """Return g's coefficients in t, where each z is the polynomial in `points` [N, D, n]."""

    def leaf(node: Node, rows: Tensor) -> Tensor:
        if not isinstance(node, Table):
            raise ValueError(f"only tables can be multiplied out as polynomials, not {node}")
        constant, slope = torch.tensor(node.arrays["values"]).double().T
        found = slope[:, None] * rows[:, None, node.variables[0]]
        found[..., 0] += constant
        return found

    size = max(1, _BLOCK_ENTRIES // (degree + 1) // sum(node.width for node in in_order(root)))
    blocks = [
        expand(root, functools.partial(leaf, rows=rows), degree) for rows in points.split(size)
    ]
    if not (found := torch.cat(blocks)).isfinite().all():
        raise ValueError("the polynomial's coefficients are too large for float64")
    return found


def _unsigned(root: Node) -> Node:
    return rebuilt(
        root, lambda node: with_parts(node, **{k: abs(a) for k, a in node.arrays.items()})
    )


def _covering(root: Node, columns: int) -> Node:
    """Return the same polynomial over all the columns: a variable that it lacks is always 0."""
    lacking = variables_in(((1 << columns) - 1) & ~scopes_of(root)[root])
    return product_of([root, *(Indicator(variable, 0) for variable in lacking)])


def _smoothed(root: Node, columns: int) -> Node:
    scopes = scopes_of(root)
    new: dict[Node, Node] = {}
    absent = functools.cache(lambda variable, width: Indicator(variable, np.zeros(width)))
    for node, scope in scopes.items():
        children = [new[child] for child in node.children]
        if isinstance(node, Sum):
            children = [
                product_of([own, *(absent(v, own.width) for v in variables_in(scope & ~scopes[c]))])
                for own, c in zip(children, node.children, strict=True)
            ]
        new[node] = with_parts(node, children)
    return _covering(new[root], columns)
