"""Gradients of the log-likelihood, from the same downward pass that serves EM."""

import copy
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from pc_core.circuits.engine import Descent, Engine, Workspace
from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Counts, Folds, Layer, SumLayer, blocks
from pc_core.circuits.leaves import DeterminantalLayer, LeafLayer, PolynomialLayer, TableLayer
from pc_core.circuits.leaves.base import add_at
from pc_core.circuits.passes import OnLeaves, Pass
from pc_core.circuits.stacks import by_layer
from pc_core.gradient_guard import guard_gradient
from pc_core.graphs import Graphs

_FIRST_DERIVATIVE = "a likelihood's gradient (a second derivative)"


class Gradients:
    """Sums the gradients of rows' unnormalised logarithms, for each layer's parameters.

    Attributes:
        stacked: the same memory as `sums`, by the engine's stacks.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self.workspace = engine, Workspace(engine.device)
        self.stacked: dict[Layer, Counts] = {
            layer: {name: torch.zeros_like(p) for name, p in layer.named_parameters()}
            for layer in engine.stacks
        }
        views = by_layer(engine.stacks, self.stacked)
        self.sums = {layer: views[layer] for layer in engine.layers}
        leaves = (layer for layer in engine.layers if isinstance(layer, LeafLayer))
        self._graphs = Graphs() if all(isinstance(x, TableLayer) for x in leaves) else None

    def add(self, batch: Batch, weights: Tensor, by_value: Tensor | None = None) -> Tensor:
        """Add each row with its weight, and return the logarithms.

        `by_value` [N, D] gathers the gradient for the continuous values.
        """

        def on_leaves(_: Pass, rows: Tensor) -> OnLeaves:
            def add(leaf: LeafLayer, seen: Any, folds: Folds, flows: Tensor) -> None:
                if isinstance(leaf, TableLayer):
                    leaf.count(seen, folds, flows, self.sums[leaf])
                    return
                slope = _differentiate(leaf, seen, folds, flows, self.sums[leaf])
                if by_value is not None and not isinstance(leaf, DeterminantalLayer):
                    if isinstance(leaf, PolynomialLayer):
                        leaf.require_no_root(seen, folds)
                    places = rows[:, None], leaf.variables[folds, None]
                    by_value.index_put_(places, slope.to(by_value.dtype), accumulate=True)

            return add

        descent = Descent(on_leaves, weights, self.sums, graphs=self._graphs)
        return self.engine.run(batch, descent, self.workspace)

    @torch.no_grad()
    def add_by_autograd(self, term: Tensor) -> None:
        """Add the gradient of a term that torch has computed from the parameters."""
        free = [
            (layer, name, parameter)
            for layer in self.sums
            for name, parameter in layer.named_parameters()
            if parameter.requires_grad
        ]
        found = torch.autograd.grad(term, [own[2] for own in free], materialize_grads=True)
        for (layer, name, parameter), gradient in zip(free, found, strict=True):
            as_flow = isinstance(layer, SumLayer | TableLayer)
            self.sums[layer][name] += gradient * parameter if as_flow else gradient

    @torch.no_grad()
    def finish(self, leave: Container[Layer] = ()) -> list[Tensor]:
        """Return the gradients, in the order of the parameters.

        The flow along an edge is its weight times its gradient. A weight of zero gets no gradient,
        so an optimiser keeps indicators and determinism as they are.

        Args:
            leave: stacks that are left with their flows.
        """
        for layer, sums in self.stacked.items():
            if isinstance(layer, SumLayer | TableLayer) and layer not in leave:
                (parameter,), (flows,) = layer.parameters(), sums.values()
                for block in blocks(parameter):
                    if isinstance(layer, TableLayer):
                        layer.share_missing(flows, block)
                    flows[block].div_(parameter[block]).nan_to_num_(0.0)
        return [gradient for sums in self.sums.values() for gradient in sums.values()]


def _differentiate(leaf: LeafLayer, seen: Any, folds: Folds, flows: Tensor, sums: Counts) -> Tensor:
    """Add the gradients of any leaves but tables to `sums`, and return those for their values."""
    own = type(seen)(*(None if part is None else part[folds].detach() for part in seen))
    # A stand-in with these folds alone, so that autograd fills no gradient for the whole layer.
    part = copy.copy(leaf)
    part._parameters = {name: nn.Parameter(p[folds]) for name, p in leaf.named_parameters()}
    own.values.requires_grad_()
    with torch.enable_grad():
        logs = part.scaled(part.log_values(own, slice(None)), slice(None)).real
    inputs = [*part.parameters(), own.values]
    *found, slope = torch.autograd.grad(logs, inputs, flows.to(logs.dtype), materialize_grads=True)
    for totals, gradient in zip(sums.values(), found, strict=True):
        add_at(totals, folds, gradient)
    return slope


class LogLikelihood(torch.autograd.Function):
    """Attaches a gradient to logarithms. Nothing is kept for it: backward goes up again."""

    @staticmethod
    def forward(
        ctx: Any,
        logs: Tensor,
        engine: Engine,
        terms: list[Batch],
        values: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        """`logs` are those of the first of the `terms`, less those of any second one."""
        ctx.engine, ctx.terms = engine, terms
        ctx.save_for_backward(values, *parameters)
        return logs.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        values = ctx.saved_tensors[0]
        by_value = torch.zeros_like(values) if ctx.needs_input_grad[3] else None
        with torch.no_grad():
            gradients = Gradients(ctx.engine)
            logs = gradients.add(ctx.terms[0], weights, by_value).real
            for given in ctx.terms[1:]:
                gradients.add(given, -weights.sum_to_size(len(given)))
        if len(undefined := (logs.isneginf() & (weights != 0)).nonzero()):
            raise ValueError(
                f"row {int(undefined[0])} has probability 0, so its logarithm has no gradient"
            )
        # A fused optimiser changes parameters without a new version.
        ctx.engine.versions = []
        # Grad mode is on under `create_graph=True`, where these may be differentiated again.
        sources = [weights, *ctx.saved_tensors]
        results = [
            None if gradient is None else guard_gradient(gradient, _FIRST_DERIVATIVE, sources)
            for gradient in (by_value, *gradients.finish())
        ]
        return None, None, None, *results
