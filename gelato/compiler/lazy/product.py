"""The keyword groups and the long ban list that a `TokenAutomaton` leaves out of its product."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gelato.arrays import Array, find_distinct_rows
from gelato.compiler.automata.automaton import REJECT
from gelato.compiler.distances import UNREACHABLE_DISTANCE, compute_distances
from gelato.compiler.lazy.witnesses import MAIN_WIDTH, Part, WitnessSearch
from gelato.compiler.routes import END, FORBIDDEN
from gelato.compiler.token_automaton import SPELLED_BAN_PENALTY, TokenAutomaton
from gelato.tokenization.vocabulary import EMPTY_PIECE

# Keywords are placed before the main automaton moves on to where there may be no room for them.
_KEYWORD_WEIGHT = 8
_BAN_WEIGHT = 1
_CACHED_BAN_STATES = 128


class Expansion(NamedTuple):
    """The successors of one joint state.

    Attributes:
        route_distances: the tokens of a witness after each route, including the route's cost.
        route_edges: for each route, its row in `edge_states`.
        edge_states: the main automaton's state and counters, then each group's state, [edges, K].
        token_distances, token_penalties: [V], if there are bans, which classes do not decide.
    """

    route_distances: Array
    route_edges: Array
    edge_states: Array
    token_distances: Array | None = None
    token_penalties: Array | None = None


class LazyProduct:
    """Numbers the combined states of the lazy parts as they are met, starting from 0.

    A state is feasible if its witness fits the budget. An instance is not thread-safe.
    """

    def __init__(self, automaton: TokenAutomaton) -> None:
        self._automaton = automaton
        self._bans = automaton.bans
        routes = automaton.routes
        self._groups = []
        for priority, factor in enumerate(automaton.lazy_factors, 1):
            targets = routes.compute_targets(factor.table)[0]
            edge_costs = np.broadcast_to(routes.lengths, targets.shape)
            distances = compute_distances(targets, edge_costs, factor.verdicts != REJECT)
            self._groups.append(Part(targets, distances, _KEYWORD_WEIGHT, priority))
        parts = list(self._groups)
        if self._bans:
            distances = np.where(self._bans.is_dead, UNREACHABLE_DISTANCE, ~self._bans.is_clean)
            parts.append(Part(self._bans.targets, distances, _BAN_WEIGHT))
            self._find_arrivals = lru_cache(_CACHED_BAN_STATES)(self._bans.find_arrivals)
        self._witnesses = WitnessSearch(automaton, parts)
        self._states = [(0,) * len(parts)]
        self._numbers = {self._states[0]: 0}
        partial_tokens = routes.alphabet.vocabulary.partial_tokens
        self._partial_indices = {each.token: index for index, each in enumerate(partial_tokens)}

    def compute_start_distance(self) -> int:
        """Return the tokens of the empty text's witness, or UNREACHABLE_DISTANCE."""
        start = np.zeros((1, MAIN_WIDTH + len(self._states[0])), int)
        return int(self._witnesses.compute_lengths(start)[0])

    def get_lower_bound(self) -> int:
        """Return a number of tokens that no text is shorter than."""
        return max([self._automaton.start_distance, *(int(g.distances[0]) for g in self._groups)])

    def advance(self, state: int, node: int, token: int) -> int:
        """Return the state after `token`, read at a node of the UTF-8 decoder."""
        routes = self._automaton.routes
        alphabet = routes.alphabet
        if (index := self._partial_indices.get(token)) is None:
            token_class = routes.token_classes[token]
            pieces = EMPTY_PIECE, max(EMPTY_PIECE, int(alphabet.vocabulary.token_pieces[token]))
        else:
            move = alphabet.decoder.moves[node, index]
            token_class = routes.move_classes[move]
            head = alphabet.region_pieces[alphabet.decoder.move_regions[move]]
            pieces = head, alphabet.decoder.move_pieces[move]
        route = routes.committed_routes[token_class]
        sources = self._states[state]
        targets = tuple(
            int(g.targets[s, route]) for g, s in zip(self._groups, sources, strict=False)
        )
        if self._bans:
            targets += (self._bans.advance(sources[-1], *pieces),)
        if self._numbers.setdefault(targets, len(self._states)) == len(self._states):
            self._states.append(targets)
        return self._numbers[targets]

    def expand(self, keys: list[tuple[int, ...]]) -> list[Expansion]:
        """Return the successors of several joint states, whose witnesses are sought together.

        Args:
            keys: each is the main automaton's state and counters, the UTF-8 node, and the state of
                this product.
        """
        successors = [self._list_successors(key) for key in keys]
        lengths = self._witnesses.compute_lengths(np.concatenate([each[1] for each in successors]))
        ends = np.cumsum([len(each[1]) for each in successors])
        return [
            self._build_expansion(key, by_route, own_lengths)
            for key, (by_route, _), own_lengths in zip(
                keys, successors, np.split(lengths, ends), strict=False
            )
        ]

    def _list_successors(self, key: tuple[int, ...]) -> tuple[Array, Array]:
        """Return the joint state after each route, without bans, and the states to complete."""
        main_state, *counts, node, state = key
        automaton = self._automaton
        edges = automaton.route_edges[main_state]
        sources = self._states[state]
        by_route = np.column_stack(
            [
                automaton.edges.targets[main_state, edges],
                automaton.edges.increments[main_state, edges] + counts,
                *(group.targets[s] for group, s in zip(self._groups, sources, strict=False)),
            ]
        )
        if not self._bans:
            return by_route, by_route
        arrivals = self._find_arrivals(sources[-1], node)
        blocks = np.append(self._bans.blocks[sources[-1]], arrivals.blocks)
        return by_route, np.column_stack([by_route[np.append(END, arrivals.routes)], blocks])

    def _build_expansion(self, key: tuple[int, ...], by_route: Array, lengths: Array) -> Expansion:
        routes = self._automaton.routes
        first, route_edges = find_distinct_rows(by_route)
        edge_states = by_route[first]
        if not self._bans:
            return Expansion(lengths + routes.costs, route_edges, edge_states)
        *_, node, state = key
        arrivals = self._find_arrivals(self._states[state][-1], node)
        pair_distances = lengths[1:] + routes.costs[arrivals.routes]
        route_distances = np.full(len(by_route), UNREACHABLE_DISTANCE)
        np.minimum.at(route_distances, arrivals.routes, pair_distances)
        route_distances[[END, FORBIDDEN]] = lengths[0], UNREACHABLE_DISTANCE
        token_distances = np.full(len(routes.token_classes), UNREACHABLE_DISTANCE)
        path_distances = pair_distances.take(arrivals.pairs) + arrivals.extra_costs
        np.minimum.at(token_distances, arrivals.tokens, path_distances)
        token_distances[routes.alphabet.vocabulary.end_tokens] = lengths[0]
        penalties = np.full(len(token_distances), -SPELLED_BAN_PENALTY, np.float32)
        penalties[arrivals.tokens[self._bans.is_clean[arrivals.blocks].take(arrivals.pairs)]] = 0
        penalties[routes.alphabet.vocabulary.end_tokens] = 0
        return Expansion(route_distances, route_edges, edge_states, token_distances, penalties)
