"""One step of gradient ascent on a circuit's layers."""

import torch
from torch import Tensor

from pc_core.circuits.em import finite_total
from pc_core.circuits.engine import Engine
from pc_core.circuits.evidence import CONTINUOUS, Batch, Columns
from pc_core.circuits.gradients import Gradients
from pc_core.circuits.layers import Layer, SumLayer, blocks
from pc_core.circuits.leaves import DeterminantalLayer, LeafLayer, TableLayer
from pc_core.circuits.leaves.table import ratio
from pc_core.circuits.statistics import mean_and_std

# How much further a weight's logarithm, to base 2, moves in a step than a plain parameter.
_LOG_RATE = 32
_IN_COLUMN_UNITS = "mean", "scale", "factor"


class Objective:
    """The normalised log-likelihood of a circuit."""

    def __init__(self, engine: Engine, columns: Columns) -> None:
        self.engine, self.columns = engine, columns

    def log_probs(self, batch: Batch) -> Tensor:
        return (self.engine.run(batch) - self.engine.run(self.columns.nothing())).real

    def differentiate(self, batch: Batch, gradients: Gradients) -> Tensor:
        """Add the gradient of the mean of `log_probs`, and return them."""
        # One more row, with nothing observed, gives the partition function.
        rows = Batch(torch.cat([batch.values, self.columns.nothing().values]))
        weights = torch.full((len(rows),), 1 / len(batch), device=self.engine.device)
        weights[-1] = -1
        logs = gradients.add(rows, weights).real
        return logs[:-1] - logs[-1]


class Adam:
    """Adam, with each parameter moved on its natural scale.

    Attributes:
        rate: the learning rate.
    """

    def __init__(self, objective: Objective, data: Batch, rate: float) -> None:
        engine, columns = objective.engine, objective.columns
        self.engine, self.objective, self.rate = engine, objective, rate
        engine.restack()
        self.gradients = Gradients(engine)
        self.softmaxes: dict[Layer, _Softmax] = {}
        self.plain: list[tuple[Tensor, Tensor, Tensor]] = []
        spread = mean_and_std(data.values)[1] if (columns.categories == CONTINUOUS).any() else None
        moves = []
        for layer, sums in self.gradients.stacked.items():
            for name, parameter in layer.named_parameters():
                if not parameter.requires_grad:
                    continue
                # The optimiser steps this from zero, which leaves the step in it.
                moves.append(move := torch.zeros_like(parameter))
                move.grad = sums[name]
                if isinstance(layer, SumLayer | TableLayer) and not layer.signed:
                    self.softmaxes[layer] = _Softmax(layer, parameter.detach(), move, sums[name])
                else:
                    self.plain.append((parameter, move, _unit(layer, name, parameter, spread)))
        self.optimiser = torch.optim.Adam([{"params": moves}], rate, maximize=True, fused=True)

    @torch.no_grad()
    def step(self, batch: Batch) -> float:
        """Learn from `batch`, and return its log-likelihood before doing so."""
        total = finite_total(self.objective.differentiate(batch, self.gradients))
        self.gradients.finish(leave=self.softmaxes)
        for softmax in self.softmaxes.values():
            softmax.differentiate()
        self.optimiser.param_groups[0]["lr"] = self.rate
        self.optimiser.step()
        for softmax in self.softmaxes.values():
            softmax.apply()
        for parameter, move, unit in self.plain:
            parameter.addcmul_(move, unit)
            move.zero_()
        for sums in self.gradients.stacked.values():
            for gradient in sums.values():
                gradient.zero_()
        self.engine.refresh()
        return total


class _Softmax:
    """Moves weights by their logarithms. Each unit keeps its total, which would otherwise drift."""

    def __init__(self, layer: Layer, weights: Tensor, move: Tensor, flows: Tensor) -> None:
        # A table's last row is derived, and its flows, of missing values, teach nothing.
        self.dim, rows = (1, slice(-1)) if isinstance(layer, TableLayer) else (2, slice(None))
        parts = weights[:, rows], move[:, rows], flows[:, rows]
        self.blocks = [
            (*(part[block] for part in parts), parts[0][block].sum(self.dim, keepdim=True))
            for block in blocks(weights)
        ]

    def differentiate(self) -> None:
        """Turn the flows into gradients."""
        for weights, _, flows, totals in self.blocks:
            flows.addcmul_(weights, ratio(flows.sum(self.dim, keepdim=True), totals), value=-1)

    def apply(self) -> None:
        for weights, move, _, totals in self.blocks:
            weights.mul_(move.mul_(_LOG_RATE).exp2_())
            weights.mul_(ratio(totals, weights.sum(self.dim, keepdim=True)))
            move.zero_()


def _unit(layer: Layer, name: str, parameter: Tensor, spread: Tensor | None) -> Tensor:
    """Return the size of a unit step: a column's spread, for what is measured in its units."""
    continuous = isinstance(layer, LeafLayer) and not isinstance(layer, DeterminantalLayer)
    if spread is None or not continuous or name not in _IN_COLUMN_UNITS:
        return parameter.new_ones(())
    own = spread[layer.get_buffer("variables")].to(parameter.dtype)[:, None, :, None]
    return own.flatten(parameter.ndim - 1)
