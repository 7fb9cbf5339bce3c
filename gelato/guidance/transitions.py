"""The integer half of a step: where each token leads, and whether the budget allows it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gelato.arrays import Array
from gelato.compiler.distances import UNREACHABLE_DISTANCE
from gelato.compiler.lazy.product import Expansion
from gelato.compiler.lazy.witnesses import MAIN_WIDTH
from gelato.compiler.token_automaton import SENTENCES
from gelato.guidance.packing import PackedPrograms
from gelato.guidance.rows import COUNTS, LAZY_STATE, NODE, POSITION, STATE, Rows
from gelato.guidance.tables import CERTAIN


class Transitions(NamedTuple):
    """The successors of each row. Routes with the same successor share an edge.

    Attributes:
        route_edges: [rows, routes].
        route_distances: the fewest tokens to acceptance after each route, [rows, routes].
        spells_ban: whether the text then ends in a word of a short ban list, [rows, routes].
        slots: the look-ahead's slots after each edge, [rows, edges, factors].
        counts: the counters after it, with any pending sentence, [rows, edges, counters].
        token_penalties: what long ban lists add to each token's score, [rows, V].
    """

    route_edges: Tensor
    route_distances: Tensor
    spells_ban: Tensor
    slots: Tensor
    counts: Tensor
    token_penalties: Tensor | None = None


def compute_transitions(packed: PackedPrograms, rows: Rows) -> Transitions:
    """Return the successors of `rows`. Only a lazy program makes this wait for the device."""
    programs = rows.programs
    edges = packed.edges.get_rows(programs, rows.cursors[:, STATE])
    targets = edges[..., 0]
    counts = rows.cursors[:, None, COUNTS] + edges[..., 1:]
    route_edges = packed.route_edges.get_rows(programs, rows.cursors[:, STATE])[..., 0]
    distances = packed.get_distances(programs, targets, counts).gather(1, route_edges)
    columns = packed.get_state_columns(programs, targets)
    counts[..., SENTENCES] += columns.pending_sentences
    distances += packed.route_costs[programs]
    spells_ban = columns.spells_ban.gather(1, route_edges)
    transitions = Transitions(route_edges, distances, spells_ban, columns.slots, counts)
    return _add_lazy_parts(packed, rows, transitions) if packed.has_lazy_parts else transitions


def advance_cursors(
    packed: PackedPrograms, programs: Tensor, cursors: Tensor, tokens: Tensor
) -> Tensor:
    """Return `cursors` [rows, CURSOR_WIDTH] after one more token each.

    An id past the vocabulary, like any forbidden token, leads to the dead state.
    """
    known_tokens = tokens.clamp(max=len(packed.token_classes) - 1)
    joint_classes = packed.token_classes[known_tokens, None]
    classes, nodes = (
        each.gather(1, joint_classes)
        for each in packed.get_token_classes(programs, cursors[:, NODE])
    )
    routes = packed.committed_routes[programs[:, None], classes]
    chosen = packed.route_edges.get_rows(programs, cursors[:, STATE])[..., 0].gather(1, routes)
    edges = packed.edges.get_rows(programs, cursors[:, STATE]).take_along_dim(chosen[..., None], 1)[
        :, 0
    ]
    states = edges[:, 0].where(tokens == known_tokens, packed.finished_states[programs] + 1)
    lazy_states = cursors[:, LAZY_STATE, None]
    if packed.has_lazy_parts:
        keys = torch.stack([programs, cursors[:, LAZY_STATE], cursors[:, NODE], known_tokens], 1)
        advanced = [
            [packed.programs[index].advance_lazy_state(*key)] for index, *key in keys.tolist()
        ]
        lazy_states = torch.tensor(advanced, device=cursors.device)
    counts = cursors[:, COUNTS] + edges[:, 1:]
    return torch.cat(
        [states[:, None], counts, nodes, lazy_states, cursors[:, POSITION, None] + 1], 1
    )


def _expand_lazy_rows(packed: PackedPrograms, keys: list[list[int]]) -> dict[int, Expansion]:
    """Return the expansion of each row that has a lazy program; a key is its program and cursor."""
    by_program: dict[int, dict[tuple[int, ...], list[int]]] = {}
    for row, (index, *cursor) in enumerate(keys):
        if packed.programs[index].automaton.is_lazy:
            by_program.setdefault(index, {}).setdefault(tuple(cursor[:POSITION]), []).append(row)
    expansions: dict[int, Expansion] = {}
    for index, groups in by_program.items():
        results = packed.programs[index].lazy_product.expand(list(groups))
        for row_indices, expansion in zip(groups.values(), results, strict=True):
            expansions |= dict.fromkeys(row_indices, expansion)
    return expansions


def _add_lazy_parts(packed: PackedPrograms, rows: Rows, transitions: Transitions) -> Transitions:
    """Give the rows that have a lazy program the transitions of the whole product."""
    keys = torch.column_stack([rows.programs, rows.budgets, rows.cursors]).tolist()
    expansions = _expand_lazy_rows(packed, [[index, *cursor] for index, _, *cursor in keys])
    if not expansions:
        return transitions
    route_edges, distances, spells_ban, slots, counts, _ = transitions
    edge_count = max(slots.shape[1], *(len(each.edge_states) for each in expansions.values()))
    lazy_edges = np.zeros((len(expansions), route_edges.shape[1]), int)
    lazy_distances = np.full_like(lazy_edges, UNREACHABLE_DISTANCE)
    lazy_slots = np.full((len(expansions), edge_count, slots.shape[2]), CERTAIN)
    lazy_counts = np.zeros((len(expansions), edge_count, counts.shape[2]), int)
    penalties = None
    for index, (row, expansion) in enumerate(expansions.items()):
        program, budget, *cursor = keys[row]
        routes = slice(len(expansion.route_edges))
        lazy_edges[index, routes] = expansion.route_edges
        lazy_distances[index, routes] = expansion.route_distances
        edges = index, slice(len(expansion.edge_states))
        lazy_slots[edges], lazy_counts[edges] = _describe_edges(
            packed, program, expansion.edge_states
        )
        if expansion.token_distances is not None and expansion.token_penalties is not None:
            if penalties is None:
                penalties = np.zeros((len(keys), len(packed.token_classes)), np.float32)
            fits = expansion.token_distances < budget - cursor[POSITION]
            penalties[row] = np.where(fits, expansion.token_penalties, -np.inf)
    indices = torch.tensor(list(expansions), device=slots.device)

    def replace_rows(tensor: Tensor, values: Array) -> Tensor:
        return tensor.index_copy(0, indices, torch.as_tensor(values, device=tensor.device))

    padding = 0, 0, 0, edge_count - slots.shape[1]
    return Transitions(
        replace_rows(route_edges, lazy_edges),
        replace_rows(distances, lazy_distances),
        spells_ban,
        replace_rows(pad(slots, padding, value=CERTAIN), lazy_slots),
        replace_rows(pad(counts, padding), lazy_counts),
        None if penalties is None else torch.as_tensor(penalties, device=slots.device),
    )


def _describe_edges(packed: PackedPrograms, program: int, states: Array) -> tuple[Array, Array]:
    """Return the `slots` and `counts` of `Transitions`, given `Expansion.edge_states`."""
    automaton = packed.programs[program].automaton
    slots = packed.state_slots[program][states[:, 0]]
    first_group = automaton.factor_states.shape[1]
    for column, group_states in enumerate(states.T[MAIN_WIDTH:], first_group):
        slots[:, column] = packed.factor_slots[program][column][group_states]
    counts = states[:, 1:MAIN_WIDTH].copy()
    counts[:, SENTENCES] += automaton.pending_sentences[states[:, 0]]
    return slots, counts
