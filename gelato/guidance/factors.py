"""The automata on which the look-ahead is computed. They score tokens, and decide nothing."""

from dataclasses import dataclass, replace

import numpy as np

from gelato.arrays import Array, find_distinct_rows, renumber
from gelato.compiler.automata.automaton import CLOSE, MAY_CLOSE, REJECT, Automaton
from gelato.compiler.distances import UNREACHABLE_DISTANCE, compute_distances
from gelato.compiler.routes import END, Routes
from gelato.compiler.token_automaton import TokenAutomaton

# Up to this many states times hidden states, the look-ahead merges no states.
_MAX_EXACT_CELLS = 2**14
# Past these numbers of clusters, states are merged by the next few characters. With `masked`,
# length limits barely affect the scores, so states can be merged sooner.
_MAX_CLUSTERS = 1000
_MAX_MASKED_CLUSTERS = 128
_CHARACTERS_AHEAD = 3


@dataclass(frozen=True, eq=False)
class Factor:
    """One factor of a constraint's look-ahead. The two states after its own are `finished`, `dead`.

    Attributes:
        successors: [states, token classes]; for a class with several routes, the shortest one's.
        distances: the fewest transitions from each state to acceptance.
        state_map: the state here of each state of the automaton that it approximates.
        masked: the HMM writes only tokens that the automaton can take, so that it fails only by
            running out of them.
        saturates: it is masked and waits for no keyword, so far from the end it always succeeds.
    """

    successors: Array
    distances: Array
    state_map: Array
    masked: bool
    saturates: bool

    @property
    def finished(self) -> int:
        return len(self.successors)

    @property
    def dead(self) -> int:
        return len(self.successors) + 1


def get_factors(automaton: TokenAutomaton, hidden_state_count: int, masked: bool) -> list[Factor]:
    """Return the look-ahead's factors, cached in `automaton`; only the first is masked."""
    key = Factor, hidden_state_count, masked
    if key not in automaton.derived:
        indices = range(len(automaton.factors))
        automaton.derived[key] = [
            _build_factor(automaton, i, hidden_state_count, masked) for i in indices
        ]
    factors: list[Factor] = automaton.derived[key]
    return factors


def _build_factor(
    source: TokenAutomaton, index: int, hidden_state_count: int, masked: bool
) -> Factor:
    automaton = source.factors[index]
    routes = source.routes
    masked = masked and index == 0
    state_map = np.arange(len(automaton))
    if len(automaton) * hidden_state_count > _MAX_EXACT_CELLS:
        is_live = _find_distances(automaton.table, automaton.verdicts) < UNREACHABLE_DISTANCE
        clusters = renumber((automaton.clusters + 1) * is_live)[1]
        merged = automaton.merge_states(clusters)
        # The representatives may lack a path that only another state of their cluster has.
        distances = _find_distances(merged.table, merged.verdicts)
        if (distances[clusters[is_live]] < UNREACHABLE_DISTANCE).all():
            automaton, state_map = merged, clusters
    has_end_token = bool(source.vocabulary.end_tokens)
    if has_end_token and len(automaton) > (_MAX_MASKED_CLUSTERS if masked else _MAX_CLUSTERS):
        blocks = _group_by_next_characters(automaton, routes)
        automaton = replace(automaton, ranks=0 * automaton.ranks).merge_states(blocks)
        state_map = blocks[state_map]
    successors, distances = _find_successors(
        automaton, routes, source.merges_into_eos and index == 0
    )
    return Factor(successors, distances, state_map, masked, masked and not source.has_keywords)


def _find_distances(targets: Array, verdicts: Array) -> Array:
    ordered = np.sort(targets, axis=1)
    costs = np.where(np.diff(ordered, axis=1, prepend=-1) != 0, 1, UNREACHABLE_DISTANCE)
    return compute_distances(ordered, costs, verdicts != REJECT)


def _group_by_next_characters(automaton: Automaton, routes: Routes) -> Array:
    """Group the states that need as many tokens and agree on the next few characters.

    The states that count a long string's characters become one.
    """
    moves = automaton.table[:, np.unique(routes.classes[routes.alphabet.single_characters])]
    distances = _find_distances(automaton.table, automaton.verdicts)
    blocks = find_distinct_rows(np.column_stack([distances, automaton.verdicts]))[1]
    for _ in range(_CHARACTERS_AHEAD):
        blocks = find_distinct_rows(np.column_stack([blocks, blocks[moves]]))[1]
    return blocks


def _find_successors(automaton: Automaton, routes: Routes, closes: bool) -> tuple[Array, Array]:
    finished = len(automaton)
    dead = finished + 1
    targets = routes.compute_targets(automaton.table)[0]
    targets[:, routes.lengths == UNREACHABLE_DISTANCE] = dead
    if closes:
        targets[np.ix_(automaton.verdicts == CLOSE, routes.starts_with_space)] = dead
    padded = np.pad(targets, ((0, 2), (0, 0)), constant_values=dead)
    distances = _find_distances(padded, np.append(automaton.verdicts, [REJECT, REJECT]))
    successors = targets[:, routes.options[:, 0]]
    for options in routes.options.T[1:]:
        columns = np.flatnonzero(options != routes.options[:, 0])
        current, other = successors[:, columns], targets[:, options[columns]]
        successors[:, columns] = np.where(distances[other] < distances[current], other, current)
    successors[distances[successors] == UNREACHABLE_DISTANCE] = dead
    is_accepting = automaton.verdicts != REJECT
    if closes:
        is_closing = (successors == dead).all(1) | (automaton.verdicts >= MAY_CLOSE)
        successors[(is_accepting & is_closing)[:, None] & (successors == dead)] = finished
    successors[is_accepting, END] = finished
    return successors, distances[:finished]
