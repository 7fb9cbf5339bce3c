"""Sparse products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ENTRIES, _COLUMNS, _WARPS = 16, 128, 2


def sum_rows(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """`embedding_bag` gives each long run to one thread; this reads many of its rows at once."""
    out, width = table.new_empty(len(offsets) - 1, table.shape[1]), table.shape[1]
    with torch.cuda.device_of(table):
        _sum_rows[len(out), triton.cdiv(width, _COLUMNS)](
            *(out, table.contiguous(), rows.contiguous(), offsets, weights, width),
            *(_ENTRIES, _COLUMNS),
            num_warps=_WARPS,
        )
    return out


@triton.jit
def _sum_rows(out, table, rows, offsets, weights, N, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr):
    run, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.load(offsets + run + 1)
    sums = tl.zeros([ENTRIES, COLUMNS], out.dtype.element_ty)
    for start in range(tl.load(offsets + run), end, ENTRIES):
        entries = start + tl.arange(0, ENTRIES)
        places = tl.load(rows + entries, entries < end, 0).to(tl.int64)[:, None] * N
        wanted = (entries < end)[:, None] & (columns < N)[None, :]
        terms = tl.load(table + places + columns[None, :], wanted, 0.0)
        if weights is not None:
            terms *= tl.load(weights + entries, entries < end, 0.0)[:, None]
        sums += terms
    tl.store(out + run.to(tl.int64) * N + columns, tl.sum(sums, 0), columns < N)
