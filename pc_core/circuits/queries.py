"""Queries that take a downward pass."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pc_core.circuits.engine import Descent, Engine
from pc_core.circuits.evidence import CONTINUOUS, UNUSED, Batch, Columns
from pc_core.circuits.layers import Counts, Folds, Layer, SumLayer
from pc_core.circuits.leaves import DeterminantalLayer, LeafLayer, TableLayer
from pc_core.circuits.passes import OnLeaves, Pass
from pc_core.random import draw_each

# Is given some leaves, their flows, and their variables' indices [F, B, d] in a flattened [N, D].
# It returns [F, B, d, values] to add to those variables.
type Collect = Callable[[LeafLayer, Any, Folds, Tensor, Tensor], Tensor]

_MARGINAL_ENTRIES = 2**26
# Below this share of mean², E[x²] - mean² has too few digits, and is recomputed about the mean.
_MIN_RELATIVE_VARIANCE = 1e-8


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


def require_possible(logs: Tensor) -> None:
    impossible = (~logs.real.isfinite()).nonzero()
    if len(impossible):
        raise ValueError(
            f"the evidence in row {int(impossible[0])} has probability 0, so nothing can be "
            "conditioned on it"
        )


def marginals(engine: Engine, columns: Columns, batch: Batch, variables: Tensor) -> Tensor:
    wanted, positions = variables.unique(return_inverse=True)
    places = torch.full_like(columns.categories, -1)
    places[wanted] = torch.arange(len(wanted), device=places.device)
    most = int(columns.categories[wanted].max())
    out = torch.zeros(len(batch), len(wanted), most, dtype=engine.dtype, device=engine.device)

    def on_leaves(_: Pass, rows: Tensor) -> OnLeaves:
        def add(leaf: LeafLayer, seen: Any, folds: Folds, flows: Tensor) -> None:
            if isinstance(leaf, DeterminantalLayer):
                own = places[leaf.variables[folds, None]]
                posteriors = (
                    leaf.posterior(seen, folds, flows).to(out.dtype) * (own >= 0)[..., None]
                )
                slots = (own.clamp(min=0) + rows[:, None] * len(wanted)).flatten()
                out.view(-1, most)[:, :2].index_add_(0, slots, posteriors.flatten(0, 2))
            if not isinstance(leaf, TableLayer):
                return
            targets = places[leaf.variables[folds, 0]]
            if len(wanted) < len(places):
                kept = (targets >= 0).nonzero()[:, 0]
                if not len(kept):
                    return
                folds = torch.arange(leaf.folds, device=kept.device)[folds][kept]
                targets, flows = targets[kept], flows[kept]
            posterior = leaf.posterior(seen, folds, flows).to(out.dtype).flatten(0, 1)
            slots = (targets[:, None] + rows * len(wanted)).flatten()
            out.view(-1, most)[:, : leaf.categories].index_add_(0, slots, posterior)

        return add

    require_possible(engine.run(batch, Descent(on_leaves)))
    totals = out.sum(2, keepdim=True)
    values = batch.values.detach()[:, wanted, None]
    observed = ~values.isnan() & columns.discrete[wanted, None]
    out.mul_(totals.reciprocal().where(~observed & (totals != 0), 0))
    out.scatter_add_(2, values.where(observed, 0).long(), observed.to(out.dtype))
    return out if torch.equal(wanted, variables) else out[:, positions]


def moments(engine: Engine, columns: Columns, batch: Batch) -> Moments:
    mean, variance = _compute_moments(engine, batch)
    inexact = (columns.categories == CONTINUOUS) & ~batch.exact
    cancelled = inexact & (variance < _MIN_RELATIVE_VARIANCE * mean.square())
    if len(rows := cancelled.any(1).nonzero()[:, 0]):
        origin = mean.where(inexact, 0)[rows]
        variance[rows] = _compute_moments(engine, batch[rows], origin).variance
    variance.masked_fill_(batch.exact, 0)
    return Moments(_with_known(mean, batch, columns, engine.dtype), variance.to(engine.dtype))


def _compute_moments(engine: Engine, batch: Batch, origin: Tensor | None = None) -> Moments:
    """Return the mean and variance [N, D] of x - `origin`, in float64."""

    def collect(leaf: LeafLayer, seen: Any, folds: Folds, flows: Tensor, slots: Tensor) -> Tensor:
        if origin is None:
            leaf_origin = flows.new_zeros((), dtype=torch.float64).expand(slots.shape)
        else:
            leaf_origin = origin.flatten()[slots]
        first, second = leaf.moments(seen, folds, flows, leaf_origin)
        # Dividing by the flow that did arrive keeps its rounding out of the variance.
        mass = flows.double().sum(2, keepdim=True).expand_as(first)
        return torch.stack([mass, first, second], 3)

    mass, first, second = _by_variable(engine, batch, collect, 3).unbind(2)
    mean = first / mass
    return Moments(mean, (second / mass - mean.square()).clamp_(min=0))


def impute(engine: Engine, columns: Columns, batch: Batch) -> Tensor:
    filled = torch.zeros(batch.values.shape, dtype=torch.float64, device=engine.device)
    if (columns.categories == CONTINUOUS).any():
        filled = _compute_moments(engine, batch).mean
    if columns.most:
        discrete = columns.discrete.nonzero()[:, 0]
        size = max(1, _MARGINAL_ENTRIES // (len(discrete) * columns.most))
        if len(batch) > size:
            require_possible(engine.run(batch))
        for start in range(0, len(batch), size):
            rows = slice(start, start + size)
            filled[rows, discrete] = (
                marginals(engine, columns, batch[rows], discrete).argmax(2).double()
            )
    return _with_known(filled, batch, columns, engine.dtype)


def complete(
    engine: Engine, columns: Columns, batch: Batch, generator: torch.Generator | None, n: int = 1
) -> Tensor:
    """Fill in each row `n` times by sampling, or by max-product if there is no generator."""
    if n != 1:
        require_possible(engine.run(batch))
        batch = batch.repeated(n)

    def collect(leaf: LeafLayer, seen: Any, folds: Folds, flows: Tensor, _: Tensor) -> Tensor:
        values = leaf.decode(seen, folds, flows, generator).double()
        return values.where(flows.sum(2, keepdim=True) > 0, 0)[..., None]

    estimates = _by_variable(
        engine, batch, collect, 1, lambda flows: draw_each(flows, generator), generator is None
    )
    return _with_known(estimates[..., 0], batch, columns, engine.dtype)


def edge_flows(engine: Engine, batch: Batch) -> dict[Layer, Tensor]:
    counts: dict[Layer, Counts] = {
        layer: layer.new_counts() for layer in engine.layers if isinstance(layer, SumLayer)
    }
    require_possible(engine.run(batch, Descent(lambda *_: lambda *_: None, counts=counts)))
    return {layer: own["weights"] for layer, own in counts.items()}


def _by_variable(
    engine: Engine,
    batch: Batch,
    collect: Collect,
    size: int,
    choose: Callable[[Tensor], Tensor] | None = None,
    maximise: bool = False,
) -> Tensor:
    """Return the sums [N, D, size] of what `collect` finds at each variable's leaves."""
    out = torch.zeros(*batch.values.shape, size, dtype=torch.float64, device=engine.device)

    def on_leaves(_: Pass, rows: Tensor) -> OnLeaves:
        def add(leaf: LeafLayer, seen: Any, folds: Folds, flows: Tensor) -> None:
            slots = leaf.variables[folds, None] + rows[:, None] * out.shape[1]
            collected = collect(leaf, seen, folds, flows, slots)
            slots = slots[..., None] * size + torch.arange(size, device=out.device)
            out.view(-1).index_add_(0, slots.flatten(), collected.flatten())

        return add

    require_possible(engine.run(batch, Descent(on_leaves, choose=choose), maximise=maximise))
    return out


def choose_result_dtype(values: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, or float64 if `dtype` would round one of the observed `values`."""
    if values.dtype != torch.float64 or dtype == torch.float64:
        return dtype
    return dtype if ((values.to(dtype) == values) | values.isnan()).all() else torch.float64


def _with_known(estimates: Tensor, batch: Batch, columns: Columns, dtype: torch.dtype) -> Tensor:
    values = batch.values.detach()
    if not columns.discrete.all():
        dtype = choose_result_dtype(values, dtype)
    estimates = estimates.masked_fill_(columns.categories == UNUSED, math.nan).to(dtype)
    return torch.where(batch.exact, values.to(dtype), estimates)
