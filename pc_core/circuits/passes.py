"""One pass up and one pass down over some rows, in one of three arithmetics.

Activations are [F, B, K]: folds, rows and units.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Counts, Folds, Layer, ProductLayer, SumLayer, log, plus
from pc_core.circuits.leaves import LeafLayer, TableLayer
from pc_core.circuits.leaves.table import ratio
from pc_core.circuits.schedule import Input, Plan, Step
from pc_core.devices import batched_linear

type Allocate = Callable[[str, tuple[int, ...], torch.dtype], Tensor]
type OnLeaves = Callable[[LeafLayer, Any, Folds, Tensor], None]

_LOG2_E = 1 / math.log(2)


class Pass(ABC):
    """Computes the nodes on `batch`, and can then send flows down from the root."""

    def __init__(
        self,
        layers: list[Layer],
        plan: Plan,
        batch: Batch,
        dtype: torch.dtype,
        allocate: Allocate,
        floor: float,
    ) -> None:
        self.plan, self.batch, self.dtype, self.allocate = plan, batch, dtype, allocate
        self.rows, self.floor = len(batch), floor
        self.signed = any(layer.signed for layer in layers)
        self.leaves = [layer for layer in layers if isinstance(layer, LeafLayer)]
        self.seen = [leaf.observe(batch, dtype) for leaf in self.leaves]

    def up(self) -> Tensor:
        """Return the logarithm [B] of the root's value; it is complex if that may be negative."""
        for step in self.plan.steps:
            if isinstance(step.layer, SumLayer):
                self._sum(step, step.layer.weights[step.folds].to(self.dtype))
            elif isinstance(step.layer, ProductLayer):
                self._product(step, step.layer)
            else:
                self._outer(step)
        return self._logs(1, step.slots)[0, :, 0].clone()

    def down(
        self,
        plan: Plan,
        weights: Tensor,
        on_leaves: OnLeaves,
        counts: Mapping[Layer, Counts] | None = None,
        choose: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Share `weights` [B] out from the root, in proportion to what each input contributed.

        Args:
            plan: the same steps as on the way up, which must not have reused slots.
            counts: where to add the flow along each edge of a sum.
            choose: picks one input [F, B, 1] of each sum, which then gets all of its flow.
        """
        flows = self._stores("flows", plan, self.dtype)
        for store in flows.values() if plan.shared else ():
            store.zero_()
        # The flows of steps that have one reader go to them directly.
        handed = {len(plan.steps) - 1: weights.to(self.dtype).expand(1, self.rows)[..., None]}
        for time in reversed(range(len(plan.steps))):
            step, placed = self.plan.steps[time], plan.steps[time]
            layer = step.layer
            own = handed.pop(time, None)
            if own is None:
                own = flows[layer.width][placed.slots].clone()
                if plan.shared:
                    flows[layer.width][placed.slots] = 0
            if isinstance(layer, SumLayer):
                edges = None if counts is None else counts[layer]["weights"][step.folds]
                shared = self._share(step, layer.weights[step.folds].to(self.dtype), own, edges)
                if choose is not None:
                    chosen = choose(shared)
                    shared.zero_().scatter_(2, chosen, own.sum(2, keepdim=True))
                parts = _split(shared, placed.inputs)
            elif isinstance(layer, ProductLayer):
                parts = [_repeated(own, part.count) for part in placed.inputs]
            else:
                parts = _outer_margins(own, placed.inputs)
            for part, flow in zip(placed.inputs, parts, strict=True):
                if part.leaf is not None:
                    on_leaves(self.leaves[part.leaf], self.seen[part.leaf], part.at, flow)
                elif part.step is not None:
                    handed[part.step] = flow
                else:
                    _deliver(flows[part.width], part.at, flow, plan.shared)

    def _stores(self, name: str, plan: Plan, dtype: torch.dtype) -> dict[int, Tensor]:
        return {
            width: self.allocate(f"{name} {width}", (slots, self.rows, width), dtype)
            for width, slots in plan.slots.items()
        }

    def _log_product(self, step: Step) -> Tensor:
        total: Any = None
        for part in step.inputs:
            if part.leaf is not None:
                logs = self._leaf_logs(part, self.leaves[part.leaf], self.seen[part.leaf])
            else:
                logs = _runs(self._logs(part.width, part.at), part.count).sum(1)
            total = logs if total is None else plus(total, logs)
        allowed = self._allowed_units(step)
        return total if allowed is None else total.masked_fill(~allowed, -math.inf)

    def _leaf_logs(self, part: Input, leaf: LeafLayer, seen: Any) -> Tensor:
        return leaf.log_product(seen, part.at, part.count)

    def _allowed_units(self, step: Step) -> Tensor | None:
        if step.layer.first not in self.batch.labels:
            return None
        labels = self.batch.labels[step.layer.first][:, step.folds].T[..., None]
        return (labels < 0) | (labels == torch.arange(step.layer.width, device=labels.device))

    @abstractmethod
    def _logs(self, width: int, at: Folds) -> Tensor: ...

    @abstractmethod
    def _product(self, step: Step, layer: ProductLayer) -> None: ...

    @abstractmethod
    def _outer(self, step: Step) -> None: ...

    @abstractmethod
    def _sum(self, step: Step, weights: Tensor) -> None: ...

    @abstractmethod
    def _share(self, step: Step, weights: Tensor, flows: Tensor, edges: Tensor | None) -> Tensor:
        """Return the flows [F, B, inputs] into a sum's inputs, and add to those of its `edges`."""


class Scaled(Pass):
    """Keeps probabilities, with one log scale for each node and row: sums are matrix products.

    A product can lose units to underflow. That is harmless if every unit of the sum above it is
    above `floor`, far larger than anything lost, and `sound` tells for which rows this held.
    """

    def up(self) -> Tensor:
        self.values = self._stores("values", self.plan, self.dtype)
        self.scales = {
            width: self.allocate(f"scales {width}", (slots, self.rows, 1), self.dtype)
            for width, slots in self.plan.slots.items()
        }
        self.norms: dict[tuple[int, int], Tensor] = {}
        self.sound = torch.ones(self.rows, dtype=torch.bool, device=self.batch.values.device)
        return super().up()

    def _sizes(self, values: Tensor) -> Tensor:
        sizes = values.abs() if self.signed else values
        # Reducing by row would pull each core's folds into the other cores' caches.
        if not (sizes.is_cpu and float(sizes.amin()) >= self.floor):
            self.sound &= sizes.amin((0, 2)) >= self.floor
        return sizes

    def _logs(self, width: int, at: Folds) -> Tensor:
        return plus(log(_read(self.values[width], at), self.signed), _read(self.scales[width], at))

    def _product(self, step: Step, layer: ProductLayer) -> None:
        values, scales = self.values[layer.width], self.scales[layer.width]
        out, scale = values[step.slots], scales[step.slots]
        stored = [part.at for part in step.inputs if part.leaf is None]
        if layer.in_logs:
            for at in stored if layer.checks_inputs else ():
                self._sizes(_read(values, at))
            logs = self._log_product(step)
            scale.copy_(_top(logs, 2))
            out.copy_(_exp(logs - scale).real)
            return
        product = None
        for part in step.inputs:
            if part.leaf is None:
                factor = _read(values, part.at)
            else:
                leaf = self.leaves[part.leaf]
                assert isinstance(leaf, TableLayer)
                factor = leaf.values(
                    self.seen[part.leaf], part.at, out if product is None else None
                )
            product = factor if product is None else torch.mul(product, factor, out=out)
        if product is not out and product is not None:
            out.copy_(product)
        if (allowed := self._allowed_units(step)) is not None:
            out.mul_(allowed)
        _add_up([_read(scales, at) for at in stored], scale)

    def _outer(self, step: Step) -> None:
        *firsts, last = [_read(self.values[part.width], part.at) for part in step.inputs]
        product = torch.ones_like(last[..., :1])
        for factor in firsts:
            product = (product[..., None] * factor[:, :, None]).flatten(2)
        out = self.values[step.layer.width][step.slots].unflatten(2, (product.shape[2], -1))
        torch.mul(product[..., None], last[:, :, None], out=out)
        scales = [_read(self.scales[part.width], part.at) for part in step.inputs]
        _add_up(scales, self.scales[step.layer.width][step.slots])

    def _inputs(self, step: Step) -> tuple[Tensor, Tensor]:
        """Return a sum's inputs [F, B, inputs] on one scale, and that scale."""
        values = [_read(self.values[part.width], part.at) for part in step.inputs]
        scales = [_read(self.scales[part.width], part.at) for part in step.inputs]
        if len(values) == 1 and step.inputs[0].count == 1:
            return values[0], scales[0]
        scales = [_runs(s, part.count) for s, part in zip(scales, step.inputs, strict=True)]
        top = _top(torch.cat(scales, 1), 1)
        parts = [
            (_runs(value, scale.shape[1]) * _exp(scale - top)).transpose(1, 2).flatten(2)
            for value, scale in zip(values, scales, strict=True)
        ]
        return torch.cat(parts, 2), top[:, 0]

    def _sum(self, step: Step, weights: Tensor) -> None:
        inputs, scale = self._inputs(step)
        width = step.layer.width
        out = batched_linear(inputs, weights, self.values[width][step.slots])
        norm = self.norms[step.layer.first, step.folds.start] = self._sizes(out).sum(2, True)
        out.div_(norm)
        torch.add(norm.log(), scale, out=self.scales[width][step.slots])

    def _share(self, step: Step, weights: Tensor, flows: Tensor, edges: Tensor | None) -> Tensor:
        inputs, _ = self._inputs(step)
        quotient = self.allocate("quotient", flows.shape, self.dtype)
        torch.div(flows, self.values[step.layer.width][step.slots], out=quotient)
        quotient.div_(self.norms[step.layer.first, step.folds.start])
        if edges is not None:
            found = self.allocate("edges", weights.shape, self.dtype)
            edges.addcmul_(batched_linear(quotient.mT, inputs.mT, found), weights)
        return batched_linear(quotient, weights.mT).mul_(inputs)


class Plain(Pass):
    """Keeps bare probabilities, for circuits that it `suits`.

    Nothing in those exceeds 1, so what underflows stays negligible beside a root above `floor`.
    """

    @staticmethod
    def suits(layers: list[Layer]) -> bool:
        """Whether all nodes are scalars, over tables, with weights that add up to at most 1."""
        if any(x.width > 1 or x.signed for x in layers):
            return False
        if not all(isinstance(x, TableLayer) for x in layers if isinstance(x, LeafLayer)):
            return False
        weights = (array for layer in layers for array in layer.arrays().values())
        return all(array.sum(2).amax() <= 1 + 1e-6 for array in weights)

    def up(self) -> Tensor:
        self.values = self._stores("values", self.plan, self.dtype)[1]
        logs = super().up()
        self.sound = logs >= math.log(self.floor)
        return logs

    def _logs(self, width: int, at: Folds) -> Tensor:
        return _read(self.values, at).log()

    def _gather(self, step: Step) -> Tensor:
        """Return the children [F, children, B] of a step's nodes."""
        parts = []
        for part in step.inputs:
            if part.leaf is None:
                values = _read(self.values, part.at)
            else:
                leaf = cast(TableLayer, self.leaves[part.leaf])
                if part.count > 1:  # only a product reads leaves, so they can be multiplied at once
                    parts.append(
                        _exp(leaf.log_product(self.seen[part.leaf], part.at, part.count)).mT
                    )
                    continue
                values = leaf.values(self.seen[part.leaf], part.at)
            parts.append(values.reshape(-1, part.count, self.rows))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _product(self, step: Step, layer: ProductLayer | None = None) -> None:
        children, out = self._gather(step), self.values[step.slots, :, 0]
        if children.shape[1] == 1:
            out.copy_(children[:, 0])
        elif children.shape[1] == 2:
            torch.mul(*children.unbind(1), out=out)  # far faster than a reduction
        else:
            torch.prod(children, 1, out=out)

    def _outer(self, step: Step) -> None:
        self._product(step)

    def _sum(self, step: Step, weights: Tensor) -> None:
        torch.bmm(weights, self._gather(step), out=self.values[step.slots].view(-1, 1, self.rows))

    def _share(self, step: Step, weights: Tensor, flows: Tensor, edges: Tensor | None) -> Tensor:
        along = ratio(self._gather(step).mT * weights, self.values[step.slots]).mul_(flows)
        if edges is not None:
            edges.add_(along.sum(1, keepdim=True))
        return along


class Logs(Pass):
    """Keeps the logarithm of every unit, which cannot underflow."""

    def up(self) -> Tensor:
        dtype = self.dtype.to_complex() if self.signed else self.dtype
        self.logs = self._stores("logs", self.plan, dtype)
        return super().up()

    def _logs(self, width: int, at: Folds) -> Tensor:
        return _read(self.logs[width], at)

    def _product(self, step: Step, layer: ProductLayer) -> None:
        self.logs[layer.width][step.slots] = self._log_product(step)

    def _outer(self, step: Step) -> None:
        total, *rest = [self._logs(part.width, part.at) for part in step.inputs]
        for logs in rest:
            total = plus(total[..., None], logs[:, :, None]).flatten(2)
        self.logs[step.layer.width][step.slots] = total

    def _terms(self, step: Step, weights: Tensor) -> Tensor:
        """Return the logarithm [F, width, inputs, B] of each weighted input."""
        parts = [_runs(self._logs(p.width, p.at), p.count).mT.flatten(1, 2) for p in step.inputs]
        inputs = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return plus(log(weights, self.signed)[..., None], inputs[:, None])

    def _reduce(self, terms: Tensor) -> Tensor:
        top = _top(terms, 2)
        return _exp(terms.sub_(top)).sum(2).log_().add_(top[:, :, 0])

    def _sum(self, step: Step, weights: Tensor) -> None:
        self.logs[step.layer.width][step.slots] = self._reduce(self._terms(step, weights)).mT

    def _share(self, step: Step, weights: Tensor, flows: Tensor, edges: Tensor | None) -> Tensor:
        totals = self.logs[step.layer.width][step.slots].mT[:, :, None]
        terms = self._terms(step, weights).sub_(totals.where(totals.real > -math.inf, 0))
        along = _exp(terms).real * flows.mT[:, :, None]
        if edges is not None:
            edges.add_(along.sum(3))
        return along.sum(1).mT


class MaxProduct(Logs):
    """Takes the largest term of each sum, and the mode of each leaf."""

    def _reduce(self, terms: Tensor) -> Tensor:
        return terms.amax(2)

    def _leaf_logs(self, part: Input, leaf: LeafLayer, seen: Any) -> Tensor:
        return _runs(leaf.scaled(leaf.log_peaks(seen, part.at), part.at), part.count).sum(1)


def _read(store: Tensor, at: Folds) -> Tensor:
    return store[at] if isinstance(at, slice) else store.index_select(0, at)


def _deliver(store: Tensor, at: Folds, flows: Tensor, add: bool) -> None:
    if not isinstance(at, slice):
        (store.index_add_ if add else store.index_copy_)(0, at, flows)
    elif add:
        store[at].add_(flows)
    else:
        store[at] = flows


def _runs(children: Tensor, count: int) -> Tensor:
    """Arrange the children of F nodes as [F, count, B, K]."""
    return children.unflatten(0, (-1, count))


def _repeated(flows: Tensor, count: int) -> Tensor:
    return flows if count == 1 else flows[:, None].expand(-1, count, -1, -1).flatten(0, 1)


def _split(flows: Tensor, inputs: list[Input]) -> list[Tensor]:
    """Cut flows [F, B, inputs] into those [F * count, B, K] of each input."""
    if len(inputs) == 1 and inputs[0].count == 1:
        return [flows]
    pieces = flows.split([part.count * part.width for part in inputs], 2)
    return [
        piece.unflatten(2, (part.count, part.width)).transpose(1, 2).flatten(0, 1)
        for piece, part in zip(pieces, inputs, strict=True)
    ]


def _outer_margins(flows: Tensor, inputs: list[Input]) -> list[Tensor]:
    margins = []
    for part in inputs:
        grid = flows.unflatten(2, (part.width, -1))
        margins.append(grid.sum(3))
        flows = grid.sum(2)
    return margins


def _add_up(terms: list[Tensor], out: Tensor) -> None:
    if len(terms) < 2:
        out.copy_(terms[0]) if terms else out.zero_()
        return
    torch.add(terms[0], terms[1], out=out)
    for term in terms[2:]:
        out.add_(term)


def _top(logs: Tensor, dim: int) -> Tensor:
    """Return the largest logarithm, or a finite number where all are -inf."""
    return logs.real.amax(dim, keepdim=True).nan_to_num_(math.nan, math.inf, 0)


def _exp(logs: Tensor) -> Tensor:
    """Exponentiate in place; on the CPU, torch's `exp2` is four times as fast as its `exp`."""
    return logs.exp_() if logs.is_complex() else logs.mul_(_LOG2_E).exp2_()
