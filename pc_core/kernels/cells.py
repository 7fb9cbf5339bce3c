"""Passes over a tree of cells. Activations are [cells, rows, K], and K is padded to WIDTH."""

import triton
import triton.language as tl

_NOT_SPECIALISED = ["first"]


@triton.jit
def _tile(cell, rows, units, B, K: tl.constexpr):
    return cell.to(tl.int64) * B * K + rows[:, None] * K + units[None, :]


@triton.jit(do_not_specialize=_NOT_SPECIALISED)
def up(
    first, leaf_starts, leaves, child_starts, children, codes, table, weights,
    products, sums, scales, B, floor,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """Write each cell's product, with its largest unit 1, and the sums of that.

    `scales` gets the logarithm to base 2 of what was divided out, or NaN if a sum is under `floor`.
    """
    cell = first + tl.program_id(0)
    rows, units = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    live = (rows < B)[:, None] & (units < K)[None, :]
    logs = tl.where(live, 0.0, -1e30)
    for index in range(tl.load(leaf_starts + cell), tl.load(leaf_starts + cell + 1)):
        leaf = tl.load(leaves + index).to(tl.int64)
        code = tl.load(codes + leaf * B + rows, rows < B, 0)
        logs += tl.log2(tl.load(table + code[:, None] * K + units[None, :], live, 1.0))
    for index in range(tl.load(child_starts + cell), tl.load(child_starts + cell + 1)):
        child = tl.load(children + index)
        logs += tl.log2(tl.load(sums + _tile(child, rows, units, B, K), live, 1.0).to(tl.float32))
    top = tl.max(logs, 1)
    product = tl.exp2(logs - top[:, None]).to(products.dtype.element_ty)
    tl.store(products + _tile(cell, rows, units, B, K), product, live)
    least = tl.full([ROWS], 1.0, tl.float32)
    for start in range(0, WIDTH, PART):
        outputs = start + tl.arange(0, PART)
        inside = (outputs < K)[:, None] & (units < K)[None, :]
        matrix = tl.load(weights + _tile(cell, outputs, units, K, K), inside, 0.0)
        found = tl.dot(product, tl.trans(matrix))
        least = tl.minimum(least, tl.min(tl.where((outputs < K)[None, :], found, 1.0), 1))
        kept = (rows < B)[:, None] & (outputs < K)[None, :]
        tl.store(sums + _tile(cell, rows, outputs, B, K), found.to(sums.dtype.element_ty), kept)
    tl.store(
        scales + cell.to(tl.int64) * B + rows, tl.where(least >= floor, top, float("nan")), rows < B
    )


@triton.jit(do_not_specialize=_NOT_SPECIALISED)
def down(
    first, parents, weights, products, sums, flows, B,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """Write the flow into each cell's product. Each sum is replaced by its flow over its value."""
    cell = first + tl.program_id(0)
    rows, units = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    live = (rows < B)[:, None] & (units < K)[None, :]
    above = tl.load(flows + _tile(tl.load(parents + cell), rows, units, B, K), live, 0.0)
    own = sums + _tile(cell, rows, units, B, K)
    quotient = above.to(tl.float32) / tl.load(own, live, 1.0).to(tl.float32)
    quotient = quotient.to(sums.dtype.element_ty)
    tl.debug_barrier()  # another thread may still have to read what this one writes
    tl.store(own, quotient, live)
    for start in range(0, WIDTH, PART):
        inputs = start + tl.arange(0, PART)
        inside = (units < K)[:, None] & (inputs < K)[None, :]
        matrix = tl.load(weights + _tile(cell, units, inputs, K, K), inside, 0.0)
        kept, places = (rows < B)[:, None] & (inputs < K)[None, :], _tile(cell, rows, inputs, B, K)
        flow = tl.dot(quotient, matrix) * tl.load(products + places, kept, 0.0).to(tl.float32)
        tl.store(flows + places, flow.to(flows.dtype.element_ty), kept)


@triton.jit
def count(
    totals, left, right, owners, weights, weight, B,
    M: tl.constexpr, K: tl.constexpr, TABLE: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Add `weight` times left.T @ right to `totals` [folds, M, K], in a fixed order.

    For a TABLE, `left` holds its rows' numbers and stands for their indicators, and `owners` gives
    each leaf's cell. For sums, the product is multiplied by their `weights`.
    """
    across: tl.constexpr = (K + ACROSS - 1) // ACROSS
    tiles: tl.constexpr = across * ((M + DOWN - 1) // DOWN)
    fold, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    outputs = tile // across * DOWN + tl.arange(0, DOWN)
    units = tile % across * ACROSS + tl.arange(0, ACROSS)
    cell = tl.load(owners + fold) if TABLE else fold
    found = tl.zeros([DOWN, ACROSS], tl.float32)
    for start in range(0, B, ROWS):
        rows = start + tl.arange(0, ROWS)
        live = (rows < B)[:, None]
        second = tl.load(right + _tile(cell, rows, units, B, K), live & (units < K)[None, :], 0.0)
        if TABLE:
            code = tl.load(left + fold.to(tl.int64) * B + rows, rows < B, 0) - fold.to(tl.int64) * M
            factor = tl.where(outputs[:, None] == code.to(tl.int32)[None, :], 1.0, 0.0).to(
                second.dtype
            )
        else:
            wanted = live & (outputs < M)[None, :]
            factor = tl.trans(tl.load(left + _tile(cell, rows, outputs, B, K), wanted, 0.0))
        found = tl.dot(factor, second, found)
    kept, places = (outputs < M)[:, None] & (units < K)[None, :], _tile(fold, outputs, units, M, K)
    if not TABLE:
        found *= tl.load(weights + places, kept, 0.0)
    tl.store(totals + places, tl.load(totals + places, kept, 0.0) + weight * found, kept)
