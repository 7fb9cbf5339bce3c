"""The fewest tokens from each automaton state, and each value of its counters, to acceptance."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gelato.arrays import Array, expand_ranges
from gelato.compiler.automata.counters import Bounds
from gelato.errors import TooLarge
from gelato.limits import MAX_TRANSITIONS

# Small enough for sums of a few to fit in 32 bits.
UNREACHABLE_DISTANCE = 2**24
COUNTER_COUNT = 2


class Edges(NamedTuple):
    """The distinct transitions out of each state, padded with duplicates or unreachable costs.

    Attributes:
        targets: [states, edges].
        increments: what each adds to the counters, [states, edges, COUNTER_COUNT].
        costs: the fewest tokens that take it, [states, edges]; 0 for ending the text.
    """

    targets: Array
    increments: Array
    costs: Array


@dataclass(frozen=True, eq=False)
class DistanceTable:
    """The distance is `values[state + sum(offsets)] + sum(shifts)`, by each counter's value.

    Attributes:
        offsets, shifts: for each counter, an array indexed by its value. The last entry serves all
            larger values.
    """

    values: Array
    offsets: tuple[Array, ...]
    shifts: tuple[Array, ...]

    def get_distances(self, states: Array, counts: Array) -> Array:
        """Return the distances [...] of `states` [...] with `counts` [..., COUNTER_COUNT]."""
        indices = states
        total_shift: Array = np.zeros((), np.int32)
        for index, (offsets, shifts) in enumerate(zip(self.offsets, self.shifts, strict=True)):
            indices = indices + offsets.take(counts[..., index], mode="clip")
            total_shift = total_shift + shifts.take(counts[..., index], mode="clip")
        distances: Array = np.minimum(self.values[indices] + total_shift, UNREACHABLE_DISTANCE)
        return distances


def compute_distances(targets: Array, costs: Array, is_accepting: Array) -> Array:
    """Search backwards from the accepting states.

    Args:
        targets, costs: [states, edges]; a cost is at least 1, or UNREACHABLE_DISTANCE.
    """
    sources, columns = np.nonzero(costs < UNREACHABLE_DISTANCE)
    order = targets[sources, columns].argsort()
    sources = sources[order]
    columns = columns[order]
    starts = targets[sources, columns].searchsorted(np.arange(len(targets) + 1))
    costs = costs[sources, columns]
    max_cost = int(costs.max(initial=1))
    distances = np.where(is_accepting, 0, UNREACHABLE_DISTANCE).astype(np.int32)
    level = last_level = 0
    while level <= last_level:
        frontier = np.flatnonzero(distances == level)
        edges = expand_ranges(starts[frontier], starts[frontier + 1] - starts[frontier])
        np.minimum.at(distances, sources[edges], costs[edges] + level)
        if len(frontier):
            last_level = level + max_cost
        level += 1
    return distances


def build_distance_table(edges: Edges, finished: int, bounds: tuple[Bounds, ...]) -> DistanceTable:
    """Return the exact distances to the state `finished` with both counters within `bounds`.

    Raises:
        TooLarge: if the table is past the limit.
    """
    if not any(each.max_index for each in bounds):
        ends_text = (edges.targets == finished) & (edges.costs == 0)
        costs = np.where(edges.costs == 0, UNREACHABLE_DISTANCE, edges.costs)
        zeros = (np.zeros(1, np.int32),) * COUNTER_COUNT
        return DistanceTable(
            compute_distances(edges.targets, costs, ends_text.any(1)), zeros, zeros
        )
    if bounds[1].max_index <= bounds[0].max_index:
        return _LayeredSearch(edges, finished, bounds).run()
    swapped = edges._replace(increments=edges.increments[..., ::-1])
    table = _LayeredSearch(swapped, finished, bounds[::-1]).run()
    return DistanceTable(table.values, table.offsets[::-1], table.shifts[::-1])


class _LayeredSearch:
    """Computes one layer [second counter, states] for each value of the first, from the top down.

    The recurrence is the same for all values on one side of the lower bound. Once successive
    layers differ by a constant, so do all further ones on that side, and they are not stored.
    """

    def __init__(self, edges: Edges, finished: int, bounds: tuple[Bounds, ...]) -> None:
        self._finished = finished
        self._bounds, inner_bounds = bounds
        self._state_count = len(edges.targets)
        inner_counts = np.arange(inner_bounds.max_index + 1, dtype=np.int32)
        self._is_inner_valid = inner_bounds.contains(inner_counts)
        self._layer_size = len(inner_counts) * self._state_count
        self._check_size(edges.targets.shape[1])
        counts = inner_counts[:, None, None] + edges.increments[..., 1].T
        # [inner counts, edges, states], so that the minimum over edges runs along rows.
        self._indices = counts.clip(max=inner_counts[-1]) * self._state_count + edges.targets.T
        self._costs = edges.costs.T
        self._steps = edges.increments[..., 0].T
        self._max_step = max(1, int(self._steps[self._costs < UNREACHABLE_DISTANCE].max()))
        self._layers: list[Array] = []
        self._layer_indices = np.zeros(self._bounds.max_index + 1, np.int32)
        self._shifts = np.zeros(self._bounds.max_index + 1, np.int32)

    def run(self) -> DistanceTable:
        count = self._bounds.max_index
        while count >= 0:
            self._layer_indices[count] = len(self._layers)
            self._layers.append(self._compute_layer(count))
            self._check_size(len(self._layers))
            count = self._extrapolate(count) - 1
        inner_offsets = np.arange(len(self._is_inner_valid), dtype=np.int32) * self._state_count
        offsets = self._layer_indices * self._layer_size, inner_offsets
        shifts = self._shifts, np.zeros_like(inner_offsets)
        return DistanceTable(np.concatenate(self._layers).ravel(), offsets, shifts)

    def _get_layer(self, count: int) -> Array:
        layer = self._layers[self._layer_indices[count]] + self._shifts[count]
        return layer.clip(max=UNREACHABLE_DISTANCE)

    def _compute_layer(self, count: int) -> Array:
        layer = np.full(
            (len(self._is_inner_valid), self._state_count), UNREACHABLE_DISTANCE, np.int32
        )
        if self._bounds.contains(np.array(count)):
            layer[self._is_inner_valid, self._finished] = 0
        steps = self._steps.clip(max=self._bounds.max_index - count)
        for step in range(1, min(self._max_step, self._bounds.max_index - count) + 1):
            costs = np.where(steps == step, self._costs, UNREACHABLE_DISTANCE)
            layer = np.minimum(layer, self._relax(self._get_layer(count + step), costs))
        costs = np.where(steps == 0, self._costs, UNREACHABLE_DISTANCE)
        while ((relaxed := self._relax(layer, costs)) < layer).any():
            layer = np.minimum(layer, relaxed)
        return layer

    def _relax(self, layer: Array, costs: Array) -> Array:
        relaxed: Array = (layer.take(self._indices) + costs).min(1)
        return relaxed

    def _extrapolate(self, count: int) -> int:
        """Fill in the layers below `count` if they follow from it; return the lowest one known."""
        low, high = self._bounds
        lowest, highest = (0, low - 1) if count < low else (low, low if high is None else high)
        if count + self._max_step > highest or count == lowest:
            return count
        layers = np.stack([self._get_layer(count + step) for step in range(self._max_step + 1)])
        is_reachable = layers[0] < UNREACHABLE_DISTANCE
        if ((layers < UNREACHABLE_DISTANCE) != is_reachable).any():
            return count
        differences = np.unique(-np.diff(layers[:, is_reachable], axis=0))
        if len(differences) > 1:
            return count
        self._layer_indices[lowest:count] = self._layer_indices[count]
        self._shifts[lowest:count] = differences.sum() * np.arange(count - lowest, 0, -1)
        return lowest

    def _check_size(self, multiplier: int) -> None:
        if multiplier * self._layer_size > MAX_TRANSITIONS:
            raise TooLarge(
                f"the constraint's table of distances is past the limit of {MAX_TRANSITIONS:,} "
                "entries; drop a part, or lower a bound on a count"
            )
