"""Probability matrices, dense or sparse plus rank one, and products with either."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from pc_core.devices import linear
from pc_core.kernels import runs_kernels

_CHUNK_ENTRIES = 2**22


def offsets_of(sizes: Tensor) -> Tensor:
    """Return where each run of the given sizes starts, and then where the last one ends."""
    return torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


def sum_rows(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the weighted sums of runs of `table[rows]`: torch's fastest sparse product."""
    if runs_kernels(table.device) and len(rows) and table.numel():
        from pc_core.kernels import sparse

        return sparse.sum_rows(table, rows, offsets, weights)
    return embedding_bag(
        rows, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


class CompressedRows(NamedTuple):
    rows: Tensor
    columns: Tensor
    values: Tensor
    offsets: Tensor


class SparseRankOne:
    """The matrix `S + outer(row_weights, column_weights)`, for S given by its entries.

    It has the parts of a tensor's interface that an HMM needs, so the two are interchangeable.

    Raises:
        ValueError: if the entries do not line up or lie outside the matrix.
    """

    def __init__(
        self,
        rows: Tensor,
        columns: Tensor,
        values: Tensor,
        row_weights: Tensor,
        column_weights: Tensor,
    ) -> None:
        self.shape = torch.Size([len(row_weights), len(column_weights)])
        if not rows.shape == columns.shape == values.shape or values.ndim != 1:
            raise ValueError("rows, columns and values must be vectors of one length")
        rows, columns = rows.long(), columns.long()
        for indices, size in zip((rows, columns), self.shape, strict=True):
            if ((indices < 0) | (indices >= size)).any():
                raise ValueError(f"an entry lies outside the {list(self.shape)} matrix")
        rows, order = rows.sort(stable=True)
        self.rows, self.columns, self.values = rows, columns[order], values[order]
        self.offsets = offsets_of(torch.bincount(rows, minlength=self.shape[0]))
        self.row_weights, self.column_weights = row_weights, column_weights
        self.dtype, self.device = values.dtype, values.device

    @classmethod
    def from_counts(cls, counts: Tensor, entries: int, prior: Tensor) -> "SparseRankOne":
        """Normalise the rows of `counts`, keeping at most `entries` of them apart.

        The largest counts are kept. What is left over becomes the rank-one term with the same row
        and column sums. `prior` holds a positive pseudocount for each column, added to every row,
        so that no probability is zero.
        """
        # Walk in the order of memory: emission counts are stored transposed.
        flipped = counts.stride(0) < counts.stride(1)
        stored = counts.T if flipped else counts
        flat = stored.flatten()
        kept = flat.new_empty(0, dtype=torch.long)
        threshold = 0.0
        for start in range(0, len(flat), _CHUNK_ENTRIES):
            large = (flat[start : start + _CHUNK_ENTRIES] > threshold).nonzero()[:, 0]
            kept = torch.cat([kept, large + start])
            if len(kept) > entries:
                best = flat[kept].topk(entries + 1)
                kept, threshold = kept[best.indices[:-1]], float(best.values[-1])
        kept = kept.sort().values
        major, minor = kept // stored.shape[1], kept % stored.shape[1]
        rows, columns = (minor, major) if flipped else (major, minor)
        values = flat[kept]
        row_rest = counts.sum(1).index_add_(0, rows, -values).clamp_(min=0) + prior.sum()
        column_rest = counts.sum(0).index_add_(0, columns, -values).clamp_(min=0)
        column_rest += prior * len(counts)
        totals = row_rest.index_add(0, rows, values)
        return cls(
            rows, columns, values / totals[rows], row_rest / totals, column_rest / column_rest.sum()
        )

    @cached_property
    def T(self) -> "SparseRankOne":
        transposed = SparseRankOne(
            self.columns, self.rows, self.values, self.column_weights, self.row_weights
        )
        transposed.__dict__["T"] = self
        return transposed

    @cached_property
    def with_rank_one_as_column(self) -> "CompressedRows":
        """The sparse part, with `row_weights` as one more column."""
        rows = torch.cat([self.rows, torch.arange(self.shape[0], device=self.device)])
        rows, order = rows.sort(stable=True)
        columns = torch.cat([self.columns, self.columns.new_full(self.shape[:1], self.shape[1])])
        offsets = self.offsets + torch.arange(len(self.offsets), device=self.device)
        values = torch.cat([self.values, self.row_weights])[order]
        return CompressedRows(rows, columns[order], values, offsets.int())

    def __getitem__(self, rows: Tensor) -> Tensor:
        """Return the given rows, dense."""
        starts = self.offsets[rows]
        sizes = self.offsets[rows + 1] - starts
        owners = torch.repeat_interleave(sizes)
        entries = torch.arange(len(owners), device=self.device)
        entries += (starts - offsets_of(sizes)[:-1])[owners]
        dense = torch.outer(self.row_weights[rows], self.column_weights)
        places = owners * self.shape[1] + self.columns[entries]
        dense.view(-1).index_add_(0, places, self.values[entries])
        return dense

    def __matmul__(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        product = sum_rows(x, self.columns, self.offsets, self.values)
        return product.addmm_(self.row_weights[:, None], self.column_weights[None] @ x)

    def to_dense(self) -> Tensor:
        return self[torch.arange(self.shape[0], device=self.device)]

    def to(
        self, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> "SparseRankOne":
        if device in (None, self.device) and dtype in (None, self.dtype):
            return self
        numbers = self.values, self.row_weights, self.column_weights
        return SparseRankOne(
            self.rows.to(device), self.columns.to(device), *(x.to(device, dtype) for x in numbers)
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors to save: compressed rows, with the narrowest indices that fit."""
        return {
            "row_sizes": self.offsets.diff().int(),
            "columns": self.columns.to(torch.uint16 if self.shape[1] <= 2**16 else torch.int32),
            "values": self.values,
            "row_weights": self.row_weights,
            "column_weights": self.column_weights,
        }

    @classmethod
    def from_tensors(cls, row_sizes: Tensor, **rest: Any) -> "SparseRankOne":
        return cls(torch.repeat_interleave(row_sizes), **rest)


Matrix = Tensor | SparseRankOne


def matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """Return `x @ matrix` in the matrix's precision."""
    if isinstance(matrix, SparseRankOne):
        return (matrix.T @ x.T).T
    return linear(x.to(matrix.dtype), matrix.T)


def lower_bound(matrix: Matrix) -> float:
    """Return a number that no entry is below; it is negative or NaN if any parameter is."""
    if isinstance(matrix, Tensor):
        return float(matrix.amin())
    least = torch.cat([matrix.values, matrix.row_weights, matrix.column_weights]).min()
    return float(matrix.row_weights.min() * matrix.column_weights.min() if least >= 0 else least)
