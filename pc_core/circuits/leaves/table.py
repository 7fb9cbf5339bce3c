"""Leaves over discrete variables."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, threshold

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Counts, Folds, blocks, keep_sign, log, normalise
from pc_core.circuits.leaves.base import CountedLayer, Prior, add_at
from pc_core.circuits.nodes import Node, Table
from pc_core.random import draw_each

# With more categories than this, a look-up is cheaper than a product with indicators.
_FEW_CATEGORIES = 4
# Stands for -inf, whose product with an indicator of 0 would be NaN.
_LOG_OF_ZERO = -1e30


@dataclass
class Seen:
    """The `values` [B, D] of all columns, or in their place `soft` likelihoods [F, B, C]."""

    layer: "TableLayer"
    values: Tensor
    soft: Tensor | None
    dtype: torch.dtype

    @cached_property
    def rows(self) -> Tensor:
        """[F, B], of the flattened table."""
        codes = self._codes().index_select(0, self.layer.variables[:, 0]).long()
        size = self.layer.categories + 1
        return codes.add_(torch.arange(0, len(codes) * size, size, device=codes.device)[:, None])

    @cached_property
    def indicators(self) -> Tensor:
        """[D * (C + 1), B]: for each column, whether it has each category or is missing."""
        codes = self._codes()
        each = torch.arange(self.layer.categories + 1, device=codes.device, dtype=codes.dtype)
        # torch converts bytes several times faster than booleans.
        found = (codes[:, None] == each[:, None]).view(torch.uint8)
        return found.flatten(0, 1).to(self.layer.table.dtype)

    def _codes(self) -> Tensor:
        codes = self.values.T.contiguous()
        if not codes.is_floating_point():
            return codes
        return (codes.float() if codes.element_size() < 4 else codes).nan_to_num(
            self.layer.categories
        )


class TableLayer(CountedLayer):
    """Has `table` [F, C + 1, K]. Its last row is the sum of the rest: a missing value's entry."""

    node_type = Table
    capturable = True

    def _add_parameters(self, nodes: list[Node], dtype: torch.dtype) -> None:
        self.categories = nodes[0].arrays["values"].shape[1]
        table = torch.zeros(self.folds, self.categories + 1, self.width, dtype=dtype)
        for fold, node in zip(table.numpy(), nodes, strict=True):
            fold[:-1] = node.arrays["values"].T
        self.table = nn.Parameter(table)
        self.signed = bool(table.amin() < 0)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, categories={self.categories}"

    def arrays(self) -> dict[str, Tensor]:
        return {"values": self.table[:, :-1].mT}

    def refresh(self) -> float:
        largest = keep_sign(self.table, self.signed)
        self.table[:, -1] = self.table[:, :-1].sum(1)
        return max(largest, float(self.table[:, -1].abs().max()))

    def observe(self, batch: Batch, dtype: torch.dtype) -> Seen:
        soft = None
        if batch.soft is not None:
            soft = batch.soft[:, self.variables[:, 0], : self.categories].to(dtype).transpose(0, 1)
        return Seen(self, batch.values.detach(), soft, dtype)

    def values(self, seen: Seen, folds: Folds, out: Tensor | None = None) -> Tensor:
        """Return the likelihood [F, B, K] of the evidence."""
        if seen.soft is not None:
            return torch.bmm(seen.soft[folds], self._entries(seen, folds), out=out)
        if out is None and self._suits_indicators(seen):
            return self._sums(self.table[folds], seen, folds, 1)
        rows, flat = seen.rows[folds], self.table.view(-1, self.width)
        if out is not None and out.dtype == flat.dtype:
            torch.index_select(flat, 0, rows.flatten(), out=out.view(-1, self.width))
            return out
        values = flat.index_select(0, rows.flatten()).view(*rows.shape, -1)
        return values.to(seen.dtype) if out is None else out.copy_(values)

    def log_values(self, seen: Seen, folds: Folds) -> Tensor:
        return self.log_product(seen, folds, 1)

    def log_product(self, seen: Seen, folds: Folds, count: int) -> Tensor:
        if seen.soft is not None or self.signed or len(seen.values) <= self.categories:
            return log(self.values(seen, folds), self.signed).unflatten(0, (-1, count)).sum(1)
        # With more rows than categories, the logarithms are cheaper to take before the look-up.
        if self._suits_indicators(seen):
            sums = self._sums(self.table[folds].log().clamp_(min=_LOG_OF_ZERO), seen, folds, count)
            return threshold(sums, _LOG_OF_ZERO / 2, -torch.inf, inplace=True)
        logs = self.table[folds].to(seen.dtype).log()
        size = self.categories + 1
        starts = torch.arange(self.folds, device=logs.device)[folds]
        shifts = (torch.arange(len(logs), device=logs.device) - starts) * size
        rows = (seen.rows[folds] + shifts[:, None]).unflatten(0, (-1, count))
        if self.width == 1:
            return logs.view(-1).index_select(0, rows.flatten()).view(*rows.shape, 1).sum(1)
        bags = embedding_bag(rows.mT.reshape(-1, count), logs.view(-1, self.width), mode="sum")
        return bags.view(len(rows), -1, self.width)

    def _suits_indicators(self, seen: Seen) -> bool:
        return self.width == 1 and self.categories <= min(_FEW_CATEGORIES, len(seen.values) - 1)

    def _sums(self, entries: Tensor, seen: Seen, folds: Folds, count: int) -> Tensor:
        """Add up what each row picks of `entries` [F, C + 1, 1], over each run of `count` folds.

        As a sparse product with the indicators, it makes no number for each leaf and row.
        """
        size = self.categories + 1
        rows = torch.arange(size, device=entries.device).add(self.variables[folds], alpha=size)
        rows, entries = (part.reshape(-1, count * size) for part in (rows, entries))
        sums = embedding_bag(rows, seen.indicators, mode="sum", per_sample_weights=entries)
        return sums.to(seen.dtype)[..., None]

    def log_peaks(self, seen: Seen, folds: Folds) -> Tensor:
        entries = self._entries(seen, folds)
        if seen.soft is None:
            missing = (self._codes(seen, folds) == self.categories)[..., None]
            return torch.where(
                missing, entries.amax(1, keepdim=True), self.values(seen, folds)
            ).log()
        by_unit = [(seen.soft[folds] * unit[:, None]).amax(2) for unit in entries.unbind(2)]
        return torch.stack(by_unit, 2).log()

    def posterior(self, seen: Seen, folds: Folds, flows: Tensor) -> Tensor:
        """Return the flow [F, B, C] into each category. Plain values count as not observed."""
        entries = self._entries(seen, folds)
        if seen.soft is None:
            return ratio(flows, self.table[folds, -1:]) @ entries.mT
        return (ratio(flows, self.values(seen, folds)) @ entries.mT).mul_(seen.soft[folds])

    def moments(
        self, seen: Seen, folds: Folds, flows: Tensor, origin: Tensor
    ) -> tuple[Tensor, Tensor]:
        codes = torch.arange(self.categories, device=flows.device, dtype=torch.float64)[:, None]
        if seen.soft is None:
            entries = self.table[folds, :-1].double()
            powers = torch.cat([codes, codes**2], 1).T @ ratio(
                entries, entries.sum(1, keepdim=True)
            )
            first, second = (flows.double() @ powers.mT).split(1, 2)
            return first, second
        posterior = self.posterior(seen, folds, flows).double()
        posterior *= ratio(flows.double().sum(2, keepdim=True), posterior.sum(2, keepdim=True))
        return posterior @ codes, posterior @ codes**2

    def decode(
        self, seen: Seen, folds: Folds, flows: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        return draw_each(self.posterior(seen, folds, flows), generator)

    def new_counts(self) -> Counts:
        return {"table": torch.zeros_like(self.table)}

    def count(self, seen: Seen, folds: Folds, flows: Tensor, counts: Counts) -> None:
        """The flow of missing values gathers in the last row, until `share_missing`."""
        totals = counts["table"]
        if seen.soft is None:
            flat = flows.reshape(-1, self.width).to(totals.dtype)
            totals.view(-1, self.width).index_add_(0, seen.rows[folds].flatten(), flat)
        else:
            shares = ratio(flows, self.values(seen, folds))
            add_at(totals[:, :-1], folds, seen.soft[folds].mT @ shares * self._entries(seen, folds))

    def share_missing(self, totals: Tensor, block: slice = slice(None)) -> None:
        missing = totals[block, -1:]
        # On a GPU the question would cost more than the work.
        if not missing.is_cpu or missing.any():
            share = ratio(missing, self.table[block, -1:])
            totals[block, :-1].addcmul_(self.table[block, :-1], share)
            missing.zero_()

    def prior(self, columns: Prior) -> Tensor:
        """Return the columns' frequencies, wherever the table is not zero."""
        prior = columns.frequencies[self.variables[:, 0], : self.categories, None].to(self.table)
        if self.table.amin() <= 0:
            prior = prior * (self.table[:, :-1] > 0)
        return ratio(prior, prior.sum(1, keepdim=True))

    def maximise(self, counts: Counts, prior: Tensor, pseudocount: float) -> None:
        for block in blocks(self.table):
            self.share_missing(counts["table"], block)
            found = counts["table"][block, :-1]
            normalise(found, prior[block], pseudocount, 1, self.table[block, :-1])
        self.table[:, -1] = prior.sum(1)

    def _entries(self, seen: Seen, folds: Folds) -> Tensor:
        return self.table[folds, :-1].to(seen.dtype)

    def _codes(self, seen: Seen, folds: Folds) -> Tensor:
        return seen.rows[folds] % (self.categories + 1)


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Divide, where `top` is 0 wherever `bottom` is."""
    return top / bottom.where(bottom != 0, 1)
