"""EM's expectations on a GPU for a tree of cells, such as an HCLT: a kernel a layer, each way.

A cell is a square sum over one product of tables and other cells. Activations and the factors of
products are rounded to bfloat16, which is unbiased, and far below the noise of a batch.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from pc_core.circuits.evidence import Batch
from pc_core.circuits.layers import Counts, Layer, ProductLayer, SumLayer
from pc_core.circuits.leaves import LeafLayer, TableLayer
from pc_core.circuits.stacks import Stacks
from pc_core.graphs import Graphs

_MOST_UNITS, _MOST_CATEGORIES = 256, 1024
_MOST_ENTRIES = 2**30
# As in `Scaled`: a sum above this has lost nothing that matters to underflow.
_FLOOR = 1e-24
_ROUNDED = torch.bfloat16
# For each padded width: a program's rows, the units of one of its products, and its warps.
_TILES = {16: (32, 16, 2), 32: (32, 32, 4), 64: (32, 64, 4), 128: (32, 128, 4), 256: (32, 128, 8)}


class Cells:
    """Numbers the cells as their weights are stacked; the root is last."""

    @classmethod
    def of(cls, stacks: Stacks) -> "Cells | None":
        """Return None unless the circuit is a tree of cells in float32."""
        layers = sorted((x for group in stacks.values() for x in group), key=lambda x: x.first)
        table, root = layers[0], layers[-1]
        sums = [whole for whole in stacks if isinstance(whole, SumLayer) and whole is not root]
        if not (
            isinstance(table, TableLayer)
            and isinstance(root, SumLayer)
            and table.table.dtype == torch.float32
            and 1 < table.width <= _MOST_UNITS
            and table.categories <= _MOST_CATEGORIES
            and len(sums) == 1
            and sums[0].weights.shape[1:] == (table.width,) * 2
            and root.weights.shape[2] == table.width
            and all(isinstance(x, SumLayer | ProductLayer) for x in layers[1:])
        ):
            return None
        factors = _factors(layers)
        return factors and cls(table, sums[0], root, stacks[sums[0]], *factors)

    def __init__(
        self,
        table: TableLayer,
        sums: SumLayer,
        root: SumLayer,
        levels: list[Layer],
        leaves: list[list[int]],
        children: list[list[int]],
    ) -> None:
        self._table, self._sums, self._root = table, sums, root
        sizes = [*(layer.folds for layer in levels), 1]
        self._levels = list(zip(np.cumsum([0, *sizes]).tolist(), sizes, strict=False))
        self._cells, device = len(leaves), table.table.device
        *self._leaves, self._owners = _links(leaves, table.folds, device)
        *self._children, self._parents = _links(children, self._cells, device)
        self._graphs = Graphs(2)

    def expect(self, batch: Batch, weight: float, counts: Mapping[Layer, Counts]) -> Tensor | None:
        """Add the rows' counts, and return their total log-likelihood.

        If a row comes near underflow or they are too many, add nothing, and return None.
        """
        from pc_core.kernels import cells as kernels

        rows, units = len(batch), self._table.width
        if not 0 < self._cells * rows * units <= _MOST_ENTRIES:
            return None
        with torch.cuda.device_of(batch.values):
            total, codes, products, quotients, flows = self._graphs.run(
                (), self._pass, batch.values
            )
            if not math.isfinite(total):
                return None
            for layer, left, right in (
                (self._table, codes, flows),
                (self._sums, quotients, products),
            ):
                (totals,) = counts[layer].values()
                folds, height = totals.shape[:2]
                down, across = min(_padded(height), 64), min(_padded(units), 128)
                kernels.count[(folds * -(-height // down) * -(-units // across),)](
                    *(totals, left, right, self._owners, self._sums.weights, weight, rows),
                    *(height, units, layer is self._table, down, across, 64),
                )
        counts[self._root]["weights"].add_(flows[-2].sum(0, dtype=torch.float32), alpha=weight)
        return total

    def _pass(self, values: Tensor) -> tuple[Tensor, ...]:
        from pc_core.kernels import cells as kernels

        cells, rows, units = self._cells, len(values), self._table.width
        codes = self._table.observe(Batch(values), torch.float32).rows
        weights = values.new_empty(cells, units, units, dtype=_ROUNDED)
        # The root is a cell whose units are all alike. The first of them gets a flow of 1.
        weights[:-1], weights[-1] = self._sums.weights, self._root.weights[0]
        products, sums, flows = values.new_empty(3, cells + 1, rows, units, dtype=_ROUNDED)
        flows[-1].zero_()[:, 0].fill_(1)
        scales = values.new_empty(cells, rows, dtype=torch.float32)
        width = _padded(units)
        block, part, warps = _TILES[width]
        tile = {"K": units, "WIDTH": width, "ROWS": block, "PART": part}
        tile |= {"num_warps": warps, "num_stages": 1}
        for first, size in self._levels:
            kernels.up[size, -(-rows // block)](
                *(first, *self._leaves, *self._children, codes, self._table.table, weights),
                *(products, sums, scales, rows, _FLOOR),
                **tile,
            )
        total = scales.sum(dtype=torch.float64) + sums[-2, :, 0].double().log2().sum()
        for first, size in reversed(self._levels):
            kernels.down[size, -(-rows // block)](
                first, self._parents, weights, products, sums, flows, rows, **tile
            )
        return total * math.log(2), codes, products, sums, flows


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _factors(layers: list[Layer]) -> tuple[list[list[int]], list[list[int]]] | None:
    """Return each cell's leaves and its children, if the layers are a tree of cells."""
    factors: dict[int, tuple[list[int], list[int]]] = {}
    cell_of: dict[int, int] = {}
    leaves, children = list[list[int]](), list[list[int]]()
    for layer in layers:
        if isinstance(layer, LeafLayer):
            continue
        assert isinstance(layer, SumLayer | ProductLayer)
        own, stored = (
            np.hstack(parts or [np.empty((layer.folds, 0), int)]).tolist()
            for parts in ([p.nodes for p in layer.inputs if (p.leaf is None) == x] for x in (0, 1))
        )
        for number, (folds, nodes) in enumerate(zip(own, stored, strict=True), layer.first):
            # Popping makes sure that no node has a second parent.
            if isinstance(layer, ProductLayer) and all(node in cell_of for node in nodes):
                factors[number] = folds, [cell_of.pop(node) for node in nodes]
            elif isinstance(layer, SumLayer) and len(nodes) == 1 and nodes[0] in factors:
                cell_of[number], (folds, below) = len(leaves), factors.pop(nodes[0])
                leaves.append(folds)
                children.append(below)
            else:
                return None
    return (leaves, children) if sum(map(len, leaves)) == layers[0].folds else None


def _links(lists: list[list[int]], count: int, device: torch.device) -> list[Tensor]:
    """Return where each list starts, their members, and the list of each of `count` members."""
    sizes = [len(own) for own in lists]
    members = np.array([member for own in lists for member in own], int)
    owners = np.full(count, len(lists))
    owners[members] = np.arange(len(lists)).repeat(sizes)
    arrays = np.cumsum([0, *sizes]), members, owners
    return [torch.tensor(array, dtype=torch.int32, device=device) for array in arrays]
