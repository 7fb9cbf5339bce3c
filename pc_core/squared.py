"""Squared circuits, whose negative weights subtract mass (Loconte et al., ICLR 2024)."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pc_core.algebra.leaves import own_parameters
from pc_core.algebra.operations import require
from pc_core.algebra.products import PlannedProduct
from pc_core.checks import validate_integer
from pc_core.circuits import fitting
from pc_core.circuits.adam import Objective
from pc_core.circuits.circuit import Circuit
from pc_core.circuits.engine import Engine
from pc_core.circuits.evidence import CONTINUOUS, UNUSED, Batch, Columns, Evidence, guard_evidence
from pc_core.circuits.folding import numbered_nodes
from pc_core.circuits.gradients import Gradients
from pc_core.circuits.layers import SumLayer
from pc_core.circuits.leaves import TableLayer
from pc_core.circuits.nodes import Node
from pc_core.circuits.queries import choose_result_dtype
from pc_core.circuits.rewriting import circuit_like
from pc_core.models import CircuitModel
from pc_core.random import draw_each, make_generator

_QUERY = "a squared circuit"
_BISECTIONS = 48


class Squared(CircuitModel):
    """The distribution c(x)² / ∫ c², for a structured-decomposable circuit c, which is copied.

    >>> from pc_core import Table
    >>> Squared(Circuit(Table(0, [-3, 4]))).log_prob([[0], [1]]).exp().detach()
    tensor([0.3600, 0.6400])
    """

    kind = "squared circuit"

    def __init__(self, circuit: Circuit) -> None:
        super().__init__()
        require(_QUERY, [circuit], "decomposable", "smooth", "structured-decomposable")
        self.base = circuit_like(circuit.root, circuit)
        self.base.metadata = dict(circuit.metadata)
        for layer in self.base.layers:
            if isinstance(layer, SumLayer | TableLayer):
                layer.signed = True
        self._partition = _Partition(self.base)
        self._built: tuple[object, Circuit] | None = None
        with torch.no_grad():
            self._partition()

    def forward(self, x: Any) -> Tensor:
        return self.log_prob(x)

    def log_prob(self, x: Any, given: Any = None) -> Tensor:
        """Return log p(x) or log p(x | given). Only complete rows alone have a gradient."""
        if given is None and not isinstance(x, Evidence):
            batch = self.base.columns.read(x)
            if _complete(batch, self.base.categories):
                logs = self.base.evaluate(x).log_abs
                return 2 * logs - self._partition().to(logs)
        with torch.no_grad():
            logs = self.to_circuit().log_prob(x, given).to(next(self.parameters()).dtype)
        query = "a squared circuit's `log_prob` with missing values, `Evidence` or `given`"
        return self.base.guard_result(logs, query, x, given)

    def to_circuit(self) -> Circuit:
        """Return c times c, for marginals, moments and the other queries. K units become K²."""
        state = self.base._current()
        if self._built is None or self._built[0] is not state:
            root = self.base.root
            square = PlannedProduct(root, root, _QUERY).build()
            self._built = state, circuit_like(square, self.base, double=True)
        return self._built[1]

    def sample(self, n: int = 1, evidence: Any = None, seed: int | None = None) -> Tensor:
        """Return `n` rows [n, D] given one plain row of `evidence`, drawn a variable at a time."""
        rows = self._draw_rows(n, evidence, seed)
        return guard_evidence(rows, "`sample`", evidence)

    @torch.no_grad()
    def _draw_rows(self, n: int, evidence: Any, seed: int | None) -> Tensor:
        square = self.to_circuit()
        columns = square.columns
        start = columns.nothing() if evidence is None else columns.read(evidence)
        if isinstance(evidence, Evidence) or len(start) != 1:
            raise ValueError("a squared circuit is sampled given one plain row")
        n = validate_integer("n", n, 0)
        rows = start.values.double().repeat(n, 1)
        generator = make_generator(seed, rows.device)
        for variable, size in enumerate(square.categories.tolist()):
            if size == UNUSED or not rows[:, variable].isnan().any():
                continue
            if size == CONTINUOUS:
                rows[:, variable] = _draw_continuous(square, rows, variable, generator)
            else:
                chances = square.marginals(rows, [variable])[:, 0].clamp(min=0)
                rows[:, variable] = draw_each(chances, generator)[:, 0]
        return rows.to(choose_result_dtype(start.values, next(self.parameters()).dtype))

    def fit(self, train: Any, valid: Any = None, **options: Any) -> list[float]:
        """Fit to complete rows by Adam, with the options and the result of `Circuit.fit`."""
        if options.get("method") == "em":
            raise ValueError('EM cannot fit a squared circuit; use method="adam"')
        state, data = self.base._prepare_training(train, "fitting")
        objective = _Likelihood(state.engine, state.columns, self._partition)
        try:
            settings = fitting.Options(**options)
            return fitting.fit(state.engine, state.columns, data, valid, settings, objective)
        finally:
            self.base._state = None


class _Partition:
    """Gives log ∫ c² with its gradient, from the planned product of c with itself."""

    def __init__(self, circuit: Circuit) -> None:
        self.layers = circuit._layers
        self.nodes = numbered_nodes(self.layers, copy=True)
        for node in self.nodes:
            # The plan drops what is zero, and it must hold whatever the weights become.
            node.arrays = {name: np.broadcast_to(1.0, a.shape) for name, a in node.arrays.items()}
        self.product = PlannedProduct(self.nodes[-1], self.nodes[-1], _QUERY)

    def __call__(self) -> Tensor:
        tensors: dict[Node, dict[str, Tensor]] = {}
        for layer in self.layers:
            for name, stack in layer.arrays().items():
                if isinstance(layer, SumLayer | TableLayer):
                    # A zero weight gets no gradient from the rows, so it must get none from here.
                    stack = stack * (stack != 0)
                for number, own in enumerate(stack.cpu().double().unbind(), layer.first):
                    tensors.setdefault(self.nodes[number], {})[name] = own
        total = self.product.log_totals(lambda n: tensors.get(n) or own_parameters(n))[0, 0].real
        if not total > -math.inf:
            raise ValueError("the circuit is zero everywhere, so its square is not a distribution")
        return total


class _Likelihood(Objective):
    def __init__(self, engine: Engine, columns: Columns, partition: _Partition) -> None:
        super().__init__(engine, columns)
        self.partition = partition

    @torch.no_grad()
    def log_probs(self, batch: Batch) -> Tensor:
        return 2 * self.engine.run(self._checked(batch)).real - float(self.partition())

    def differentiate(self, batch: Batch, gradients: Gradients) -> Tensor:
        weights = torch.full((len(batch),), 2 / len(batch), device=self.engine.device)
        logs = gradients.add(self._checked(batch), weights).real
        with torch.enable_grad():
            below = -self.partition()
        gradients.add_by_autograd(below)
        return 2 * logs + float(below.detach())

    def _checked(self, batch: Batch) -> Batch:
        if not _complete(batch, self.columns.categories):
            raise ValueError("a squared circuit is fitted to complete rows, without NaN")
        return batch


def _complete(batch: Batch, categories: Tensor) -> bool:
    return bool((batch.exact | (categories == UNUSED)).all())


def _draw_continuous(
    square: Circuit, rows: Tensor, variable: int, generator: torch.Generator
) -> Tensor:
    """Invert the conditional distribution function by bisection."""
    mean, variance = (part[:, variable] for part in square.moments(rows))
    share = torch.empty_like(mean).uniform_(2**-53, 1, generator=generator)
    # Cantelli's inequality brackets the quantile.
    low = mean - (variance * (1 - share) / share).sqrt()
    high = mean + (variance * share / (1 - share)).sqrt()
    target = square.evaluate(rows).log_abs + share.log()
    upper = torch.full_like(rows, math.nan)
    for _ in range(_BISECTIONS):
        upper[:, variable] = middle = (low + high) / 2
        below = square.evaluate(Evidence(rows, upper=upper)).log_abs < target
        low, high = middle.where(below, low), high.where(below, middle)
    return (low + high) / 2
