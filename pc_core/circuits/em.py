"""One step of EM on a circuit's layers."""

import math
from typing import Any

import torch
from torch import Tensor

from pc_core.circuits.cells import Cells
from pc_core.circuits.engine import Descent, Engine, Workspace
from pc_core.circuits.evidence import Batch, Columns
from pc_core.circuits.layers import Counts, Folds, Layer, SumLayer
from pc_core.circuits.leaves import CountedLayer, LeafLayer, Prior, TableLayer
from pc_core.circuits.leaves.ranges import Ranges
from pc_core.circuits.stacks import by_layer
from pc_core.circuits.statistics import column_prior
from pc_core.graphs import Graphs
from pc_core.kernels import runs_kernels
from pc_core.processes import ALONE, Processes
from pc_core.stepwise import RunningCounts


class EM:
    """Stepwise EM. The flows of each batch go straight into the running counts.

    Attributes:
        rate: a batch's share of the running counts; at least its share of the data.
        processes: each is given every batch whole, and counts its share of the rows.
    """

    def __init__(
        self,
        engine: Engine,
        columns: Columns,
        data: Batch,
        rate: float,
        smoothing: float,
        range_smoothing: float = 0.0,
        processes: Processes = ALONE,
        gaussian_smoothing: float = 0.0,
    ) -> None:
        if engine.signed:
            raise ValueError('EM needs weights that are not negative; use method="adam"')
        for kind in lacking_em(engine):
            raise ValueError(f'EM cannot fit {kind} leaves; use method="adam"')
        self.engine, self.rate, self.smoothing = engine, rate, smoothing
        self.workspace, self.processes = Workspace(engine.device), processes
        stacks = engine.restack()
        self.layers = [x for x in stacks if isinstance(x, SumLayer | CountedLayer)]
        prior = column_prior(data.values, columns.categories)
        self.priors = {layer: _prior(layer, prior) for layer in self.layers}
        self.range_smoothing = range_smoothing
        self.gaussian_smoothing = gaussian_smoothing
        self._variances = prior.variance
        self.ranges: dict[Layer, Ranges] = {
            layer: Ranges(layer, self.priors[layer])
            for layer in self.layers
            if range_smoothing and isinstance(layer, TableLayer)
        }
        self.counts: dict[Layer, Counts] = {layer: layer.new_counts() for layer in self.layers}
        self._edges, self._graphs = by_layer(stacks, self.counts), Graphs()
        self._cells = Cells.of(stacks) if runs_kernels(engine.device) else None
        sums = {f"{x.first} {name}": t for x in self.layers for name, t in self.counts[x].items()}
        self.running = RunningCounts(sums, 1 / len(data), len(data), len(data))
        # The present parameters count as the data seen so far.
        self._log_partition = float(self._expect(columns.nothing(), len(data)))

    @torch.no_grad()
    def step(self, batch: Batch) -> float:
        """Learn from `batch`, and return its log-likelihood before doing so."""
        weight, sums = self.running.admit(len(batch), self.rate), self.running.sums.values()
        if not self.processes.first:
            for earlier in sums:
                earlier.zero_()  # the sum over processes takes them from the first
        own, found = self.processes.share(batch), None
        # EM on all the rows at once promises never to lose ground, which rounding would break.
        if self._cells and batch.is_plain and len(batch) < self.running.total:
            found = self._cells.expect(own, weight, self.counts)
        found = self._expect(own, weight).sum() if found is None else found
        found = found - len(own) * self._log_partition
        self.processes.sum([found, *sums])
        total, self._log_partition = finite_total(found), 0.0
        # Units that nothing reaches still need a distribution.
        least = torch.finfo(self.engine.dtype).tiny ** 0.5
        pseudocount = max(self.smoothing / self.running.unit, least)
        # Running counts that forget fast rest on fewer rows, and need a stronger pull.
        forgetting = max(1, self.running.total * self.rate / (2 * len(batch)))
        strength = self.range_smoothing * forgetting / self.running.unit
        for layer in self.layers:
            if all(parameter.requires_grad for parameter in layer.parameters()):
                counts = self.counts[layer]
                if self.gaussian_smoothing and isinstance(layer, CountedLayer):
                    variance = self._variances[layer.variables][:, None]
                    pseudo_rows = self.gaussian_smoothing / self.running.unit
                    counts = layer.smooth_counts(counts, variance, pseudo_rows)
                layer.maximise(counts, self.priors[layer], pseudocount)
                if "log_scale" in layer._parameters:
                    layer.get_parameter("log_scale").zero_()  # the counts have taken it in
                if layer in self.ranges:
                    self.ranges[layer].pull(counts["table"], pseudocount, strength)
        return total

    def _expect(self, batch: Batch, weight: float) -> Tensor:
        def count(leaf: LeafLayer, seen: Any, folds: Folds, flows: Tensor) -> None:
            assert isinstance(leaf, CountedLayer)
            leaf.count(seen, folds, flows, self.counts[leaf])

        descent = Descent(lambda *_: count, weight, self._edges, graphs=self._graphs)
        return self.engine.run(batch, descent, self.workspace)


def lacking_em(engine: Engine) -> list[str]:
    """Return the kinds of the leaves that have no M-step."""
    leaves = (layer for layer in engine.layers if isinstance(layer, LeafLayer))
    return [leaf.node_type.kind for leaf in leaves if not isinstance(leaf, CountedLayer)]


def _prior(layer: SumLayer | CountedLayer, columns: Prior) -> Tensor:
    with torch.no_grad():
        return layer.prior(columns) if isinstance(layer, LeafLayer) else layer.prior()


def finite_total(logs: Tensor) -> float:
    total = float(logs.sum())
    if not math.isfinite(total):
        raise ValueError(
            "a training row has probability 0 under the circuit, so it cannot be fitted"
        )
    return total
