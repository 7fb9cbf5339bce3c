"""G_r[s, h]: the probability of acceptance with r tokens left, after a token from hidden state h.

    G_r[s] = A @ sum over token classes c of W[c] * G_(r-1)[successor(s, c)]

A state's rows run from r = its distance to acceptance up to a fixed depth, so the size of a table
depends on neither the budget nor the length of the shortest text. Past the last row, successive
rows differ by little more than a scale, which is extrapolated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gelato.arrays import Array, expand_ranges, hash_labels
from gelato.errors import TooLarge
from gelato.guidance.factors import Factor
from gelato.limits import MAX_TABLE_BYTES
from pc_core import HMM
from pc_core.matrices import matmul, sum_rows

# The first two slots, and rows of ones: for certain success, and for states that have no row.
CERTAIN, ABSENT = 0, 1
DEPTH = 33
_MIN_DEPTH = 4
# A table of up to this many cells is as deep as the budget; one past the bytes is made shallower.
_MAX_FULL_DEPTH_CELLS = 2**19
_PREFERRED_BYTES = 256 * 2**20
_ABSENT_LOG_SCALE = -1e4
# The nats for each token that a horizon lacks to reach a state's first row.
_SHORTFALL_PENALTY = 4.0
_SLOPE_BASELINE = 4
# The states that are computed together: on a CPU, as many as stay in its cache.
_CPU_CHUNK_STATES = 64
_DEVICE_CHUNK_STATES = 16384


class TableSpec(NamedTuple):
    """Which rows one factor's table has.

    Attributes:
        depths: the number of rows of each state; 0 if it cannot be accepted within the budget.
    """

    factor: Factor
    depths: Array


def plan_table(factor: Factor, hmm: HMM, budget: int) -> TableSpec:
    """Return the rows that texts of at most `budget` tokens need.

    Raises:
        TooLarge: if the table would pass MAX_TABLE_BYTES.
    """
    needed = (budget - factor.distances).clip(min=0)
    cells = max(1, int(np.count_nonzero(needed))) * hmm.states
    depth = max(_MIN_DEPTH, min(DEPTH, _PREFERRED_BYTES // (cells * hmm.dtype.itemsize)))
    depths = needed.clip(max=max(depth, _MAX_FULL_DEPTH_CELLS // cells))
    if (size := int(depths.sum()) * hmm.states * hmm.dtype.itemsize) > MAX_TABLE_BYTES:
        raise TooLarge(
            f"the look-ahead needs {size / 2**30:.1f} GiB for {len(depths):,} automaton states, "
            f"past the limit of {MAX_TABLE_BYTES / 2**30:.0f} GiB; drop a part of the constraint"
        )
    return TableSpec(factor, depths)


class _Chunk(NamedTuple):
    """The sums for a run of states. A term is one (class set, target) that their edges share."""

    slots: Tensor
    term_sets: Tensor
    term_targets: Tensor
    edge_terms: Tensor
    edge_sources: Tensor
    offsets: Tensor


class _Edges(NamedTuple):
    """Transitions between slots, each for a set of token classes, ordered by source."""

    sources: Array
    targets: Array
    sets: Array
    set_totals: Tensor  # [sets, H]: the probability that each hidden state emits from each set


class TablePool:
    """The tables of several factors in one tensor. A *slot* is one state of one factor.

    The rows are undefined until `compute_tables` or `copy_table` fills them.

    Attributes:
        values, log_scales: a row of G is `values[i] * exp(log_scales[i])`; [rows, H] and [rows].
    """

    def __init__(self, specs: Sequence[TableSpec], hmm: HMM) -> None:
        self._specs = specs
        self._hmm = hmm
        self._floor = torch.finfo(hmm.dtype).tiny ** 0.5
        self._slot_starts = np.cumsum([ABSENT + 1, *(len(spec.depths) for spec in specs)])
        self._depths = np.concatenate([[1, 1], *(spec.depths for spec in specs)])
        self._distances = np.concatenate([[0, 0], *(spec.factor.distances for spec in specs)])
        self._row_starts = np.append(0, self._depths.cumsum())
        sizes = np.diff(self._slot_starts, prepend=0)
        self._is_masked = np.repeat([False, *(spec.factor.masked for spec in specs)], sizes)
        saturates = np.repeat([False, *(spec.factor.saturates for spec in specs)], sizes)
        columns = self._row_starts[:-1], self._distances, self._depths - 1, saturates
        self._slot_columns = self._to_tensor(np.column_stack(columns))
        self.values = hmm.initial.new_empty(int(self._row_starts[-1]), hmm.states)
        self.values[: ABSENT + 1] = 1
        self.log_scales = self.values.new_zeros(len(self.values))
        self.log_scales[ABSENT] = _ABSENT_LOG_SCALE
        self._slopes = self.values.new_zeros(len(self._depths))

    def get_slots(self, index: int) -> Array:
        """Return the slot of each state of factor `index`, then those of `finished` and `dead`."""
        depths = self._specs[index].depths
        slots = np.where(depths > 0, self._slot_starts[index] + np.arange(len(depths)), ABSENT)
        return np.append(slots, [CERTAIN, ABSENT])

    def look_up(self, slots: Tensor, horizons: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row of `values`, and the log scale, of G at `horizons`; they broadcast."""
        starts, distances, last, saturates = self._slot_columns[slots].unbind(-1)
        slack = horizons - distances
        rows = (starts + slack.clamp(min=0).minimum(last)).masked_fill_(
            (slack > last) & (saturates > 0), CERTAIN
        )
        log_scales = self.log_scales[rows]
        growth = ((horizons + 1) / (distances + last + 1)).clamp_(min=1).log_()
        log_scales = (log_scales + self._slopes[slots] * growth).minimum(log_scales.clamp(min=0))
        return rows, log_scales + _SHORTFALL_PENALTY * slack.clamp(max=0)

    def copy_table(self, index: int, source: "TablePool", source_index: int) -> None:
        """Fill the table of factor `index` from the equal one in another pool."""
        slots, rows = self._get_ranges(index)
        source_slots, source_rows = source._get_ranges(source_index)
        self.values[rows] = source.values[source_rows]
        self.log_scales[rows] = source.log_scales[source_rows]
        self._slopes[slots] = source._slopes[source_slots]

    def compute_tables(self, class_totals: dict[int, Tensor]) -> None:
        """Fill several tables together, layer by layer.

        Args:
            class_totals: for the index of each factor, W [token classes, H].
        """
        edges = self._concatenate_edges(class_totals)
        slots = np.concatenate([np.arange(*self._slot_starts[i : i + 2]) for i in class_totals])
        slots = slots[self._depths[slots] > 0]
        starts = self._distances[slots]
        stops = starts + self._depths[slots]
        self.values[self._to_tensor(self._row_starts[slots[starts == 0]])] = 1
        allowed_mass = self._compute_allowed_mass(edges) if self._is_masked[slots].any() else None
        # The states of a layer, and their usable edges, change only at these layers.
        changes = {1, *starts.tolist(), *(starts + 1).tolist(), *stops.tolist()}
        plan: list[_Chunk] = []
        for layer in range(1, int(stops.max(initial=0))):
            if layer in changes:
                plan = self._plan_layer(edges, slots[(starts <= layer) & (layer < stops)], layer)
            for chunk in plan:
                self._compute_chunk(chunk, layer, edges.set_totals, allowed_mass)
        self._fit_slopes(slots[self._depths[slots] > _SLOPE_BASELINE])

    def _get_ranges(self, index: int) -> tuple[slice, slice]:
        start, stop = self._slot_starts[index : index + 2]
        return slice(start, stop), slice(self._row_starts[start], self._row_starts[stop])

    def _concatenate_edges(self, class_totals: dict[int, Tensor]) -> _Edges:
        parts = [self._find_edges(index, class_totals[index]) for index in sorted(class_totals)]
        set_starts = np.cumsum([0, *(len(part.set_totals) for part in parts)])
        return _Edges(
            np.concatenate([part.sources for part in parts]),
            np.concatenate([part.targets for part in parts]),
            np.concatenate(
                [part.sets + start for part, start in zip(parts, set_starts, strict=False)]
            ),
            torch.cat([part.set_totals for part in parts]),
        )

    def _find_edges(self, index: int, class_totals: Tensor) -> _Edges:
        """Merge the classes that lead from one state to the same target; few such sets occur."""
        factor = self._specs[index].factor
        classes = np.argsort(factor.successors, axis=1, kind="stable")
        targets = np.take_along_axis(factor.successors, classes, 1)
        starts = np.flatnonzero(np.diff(targets, axis=1, prepend=-1))
        sizes = np.diff(starts, append=targets.size)
        hashes = np.add.reduceat(hash_labels(classes, seed=0).ravel(), starts)
        is_live = targets.ravel()[starts] != factor.dead
        starts = starts[is_live]
        sizes = sizes[is_live]
        _, first, sets = np.unique(hashes[is_live], return_index=True, return_inverse=True)
        members = classes.ravel()[expand_ranges(starts[first], sizes[first])]
        offsets = np.append(0, sizes[first].cumsum())
        totals = sum_rows(class_totals, self._to_tensor(members), self._to_tensor(offsets))
        sources = self._slot_starts[index] + starts // targets.shape[1]
        return _Edges(sources, self.get_slots(index)[targets.ravel()[starts]], sets, totals)

    def _compute_allowed_mass(self, edges: _Edges) -> Tensor:
        """Return what each slot's rows are divided by [slots, H]: 1 unless it is masked."""
        offsets = np.searchsorted(edges.sources, np.arange(len(self._depths) + 1))
        sums = sum_rows(edges.set_totals, self._to_tensor(edges.sets), self._to_tensor(offsets))
        mass = matmul(sums, self._hmm.transition.T).clamp_(min=self._floor).contiguous()
        return mass.masked_fill_(self._to_tensor(self._is_masked)[:, None] == 0, 1)

    def _plan_layer(self, edges: _Edges, slots: Array, layer: int) -> list[_Chunk]:
        positions = np.full(len(self._depths), -1)
        positions[slots] = np.arange(len(slots))
        is_used = (positions[edges.sources] >= 0) & (edges.targets != ABSENT)
        is_used &= self._distances[edges.targets] < layer
        sources = positions[edges.sources[is_used]]
        codes = edges.targets[is_used] * len(edges.set_totals) + edges.sets[is_used]
        bounds = np.searchsorted(sources, np.arange(len(slots) + 1))
        size = _CPU_CHUNK_STATES if self._hmm.device.type == "cpu" else _DEVICE_CHUNK_STATES
        plan = []
        for start in range(0, len(slots), size):
            offsets = bounds[start : start + size + 1]
            span = slice(offsets[0], offsets[-1])
            terms, edge_terms = np.unique(codes[span], return_inverse=True)
            term_targets, term_sets = np.divmod(terms, len(edges.set_totals))
            arrays = [slots[start : start + size], term_sets, term_targets, edge_terms]
            arrays += [sources[span] - start, offsets - offsets[0]]
            plan.append(
                _Chunk(*self._to_tensor(np.concatenate(arrays)).split(list(map(len, arrays))))
            )
        return plan

    def _find_rows(self, slots: Tensor, layer: int) -> Tensor:
        starts, distances, last, _ = self._slot_columns[slots].unbind(-1)
        return starts + (layer - distances).minimum(last)

    def _compute_chunk(
        self, chunk: _Chunk, layer: int, set_totals: Tensor, allowed_mass: Tensor | None
    ) -> None:
        previous = self._find_rows(chunk.term_targets, layer - 1)
        scales = self.log_scales[previous][chunk.edge_terms]
        largest = scales.new_full(chunk.slots.shape, _ABSENT_LOG_SCALE)
        largest.scatter_reduce_(0, chunk.edge_sources, scales, "amax")
        weights = (scales - largest[chunk.edge_sources]).exp_().clamp_(min=self._floor)
        terms = self.values.index_select(0, previous)
        terms *= set_totals.index_select(0, chunk.term_sets)
        sums = sum_rows(terms, chunk.edge_terms, chunk.offsets, weights)
        values = matmul(sums, self._hmm.transition.T).contiguous()
        if allowed_mass is not None:
            values /= allowed_mass.index_select(0, chunk.slots)
        peaks = values.amax(1).clamp_(min=self._floor**1.5)
        rows = self._find_rows(chunk.slots, layer)
        # The floor keeps what the automaton allows from rounding to impossible.
        self.values.index_copy_(0, rows, values.div_(peaks[:, None]).clamp_(min=self._floor))
        self.log_scales.index_copy_(0, rows, largest + peaks.log())

    def _fit_slopes(self, slots: Array) -> None:
        """With k rare keywords missing, G grows as r to the power k; estimate that power."""
        indices = self._to_tensor(slots)
        starts, distances, last, _ = self._slot_columns[indices].unbind(-1)
        rows = torch.stack([starts + last, starts + last - _SLOPE_BASELINE])
        means = self.values[rows].mean(-1).log() + self.log_scales[rows]
        run = ((distances + last + 1) / (distances + last + 1 - _SLOPE_BASELINE)).log()
        self._slopes[indices] = ((means[0] - means[1]) / run).clamp_(min=0).to(self._slopes.dtype)

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, dtype=torch.long, device=self._hmm.device)
