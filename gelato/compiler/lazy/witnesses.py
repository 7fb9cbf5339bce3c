"""Completions that prove a product of automata feasible, without the product being built."""

from typing import NamedTuple

import numpy as np

from gelato.arrays import Array, to_row_keys
from gelato.compiler.distances import COUNTER_COUNT, UNREACHABLE_DISTANCE
from gelato.compiler.token_automaton import TokenAutomaton

# A joint state is the main automaton's state and counters, and then the state of each part.
MAIN_WIDTH = 1 + COUNTER_COUNT
_MAIN_WEIGHT = 2
_INFINITE_POTENTIAL = 2**22
_RANK_STEP = 2**14
_CHUNK_CELLS = 2**22
_MAX_CACHED_STATES = 2**19


class Part(NamedTuple):
    """An automaton beside the main one.

    Attributes:
        targets: [states, routes].
        distances: the fewest tokens from each state to acceptance.
        weight: the multiplier of its distance in the potential.
        priority: parts above 0 stay accepted once they are, and are finished highest first.
    """

    targets: Array
    distances: Array
    weight: int
    priority: int = 0


class WitnessSearch:
    """Completes a joint state greedily: each token minimizes the sum of weighted distances.

    It must make progress: bring the first unfinished part of those with a priority nearer, or leave
    that as it is and lower the sum. The sum alone would stall where keywords begin alike.

    The choice depends on the joint state alone. So a state whose completion takes n tokens has a
    token that leads to one whose completion takes fewer, and a row that keeps to states with a
    short enough completion is never stuck.
    """

    def __init__(self, main: TokenAutomaton, parts: list[Part]) -> None:
        self._main = main
        self._routes = np.flatnonzero(main.routes.lengths < UNREACHABLE_DISTANCE)
        self._costs = main.routes.costs[self._routes]
        self._max_counts = np.array([bounds.max_index for bounds in main.bounds])
        sizes = np.array([len(part.targets) for part in parts])
        self._offsets = (sizes.cumsum() - sizes).astype(np.int32)
        pairs = zip(parts, self._offsets, strict=True)
        self._targets = np.concatenate([p.targets[:, self._routes] + offset for p, offset in pairs])
        weighted = np.concatenate([part.weight * part.distances.astype(np.int64) for part in parts])
        self._potentials = weighted.clip(max=_INFINITE_POTENTIAL).astype(np.int32)
        ranks = [p.priority * _RANK_STEP + p.distances.clip(max=_RANK_STEP - 1) for p in parts]
        is_open = np.concatenate([(part.distances > 0) & bool(part.priority) for part in parts])
        self._ranks = (np.concatenate(ranks) * is_open).astype(np.int32)
        is_sink = (self._targets == np.arange(len(self._targets))[:, None]).all(1)
        self._is_settled = is_sink & (self._potentials == 0)
        self._next_potentials = self._potentials[self._targets]
        self._next_ranks = self._ranks[self._targets]
        self._lengths: dict[bytes, int] = {}

    def compute_lengths(self, states: Array) -> Array:
        """Return the tokens that complete each joint state [N, ...], or UNREACHABLE_DISTANCE."""
        if len(self._lengths) > _MAX_CACHED_STATES:
            self._lengths = {}
        states = states.astype(np.int32)
        states[:, 1:MAIN_WIDTH] = states[:, 1:MAIN_WIDTH].clip(max=self._max_counts)
        states[:, MAIN_WIDTH:] += self._offsets
        keys = to_row_keys(states)
        self._complete(keys)
        return np.array([self._lengths[key] for key in keys])

    def _complete(self, keys: list[bytes]) -> None:
        lengths = self._lengths
        steps: dict[bytes, tuple[tuple[int, int], int, bytes]] = {}
        size = max(1, _CHUNK_CELLS // (len(self._offsets) * max(1, len(self._routes))))
        while keys := [key for key in set(keys) if key not in lengths and key not in steps]:
            chunk, keys = keys[:size], keys[size:]
            states = np.frombuffer(b"".join(chunk), np.int32).reshape(len(chunk), -1)
            for key, stage, length, cost, target in zip(chunk, *self._step(states), strict=True):
                if length >= 0:
                    lengths[key] = length
                else:
                    steps[key] = stage, cost + 1, target
                    keys.append(target)
        for key, (_, cost, target) in sorted(steps.items(), key=lambda step: step[1][0]):
            lengths[key] = min(UNREACHABLE_DISTANCE, cost + lengths[target])

    def _step(
        self, states: Array
    ) -> tuple[list[tuple[int, int]], list[int], list[int], list[bytes]]:
        """Return each state's (rank, potential), its length or else -1, and its greedy route's
        cost and target.
        """
        main = self._main
        rows = np.arange(len(states))
        sources, counts, parts = states[:, 0], states[:, 1:MAIN_WIDTH], states[:, MAIN_WIDTH:]
        distances = main.distances.get_distances(sources, counts)
        potentials = self._potentials[parts].sum(1) + _MAIN_WEIGHT * distances
        rank = self._ranks[parts].max(1)

        edge_counts = (counts[:, None] + main.edges.increments[sources]).clip(max=self._max_counts)
        edge_distances = main.distances.get_distances(main.edges.targets[sources], edge_counts)
        edges = main.route_edges[sources][:, self._routes]
        next_potentials = self._next_potentials[parts].sum(1, np.int32)
        next_potentials += _MAIN_WEIGHT * np.take_along_axis(edge_distances, edges, 1)
        next_ranks = self._next_ranks[parts].max(1)
        is_lower = (next_ranks == rank[:, None]) & (next_potentials < potentials[:, None])
        progresses = (is_lower | (next_ranks < rank[:, None])) & (
            next_potentials < _INFINITE_POTENTIAL
        )
        chosen = np.where(progresses, next_potentials + 2 * self._costs, 2**30).argmin(1)
        edge = edges[rows, chosen]
        targets = [main.edges.targets[sources, edge], edge_counts[rows, edge]]
        targets.append(self._targets[parts, chosen[:, None]])

        lengths = np.where(progresses.any(1), -1, UNREACHABLE_DISTANCE)
        # Once only the main automaton is left, its own distance is exact.
        is_known = self._is_settled[parts].all(1) | (potentials == 0)
        lengths[is_known] = distances[is_known]
        stages = list(zip(rank.tolist(), potentials.tolist(), strict=True))
        keys = to_row_keys(np.column_stack(targets).astype(np.int32))
        return stages, lengths.tolist(), self._costs[chosen].tolist(), keys
