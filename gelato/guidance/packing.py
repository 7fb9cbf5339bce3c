"""Concatenates the tables of several constraints into tensors on the guide's device."""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from gelato.arrays import Array, intersect_classes, renumber
from gelato.compiler.distances import COUNTER_COUNT, UNREACHABLE_DISTANCE
from gelato.compiler.lazy.product import LazyProduct
from gelato.compiler.routes import FORBIDDEN
from gelato.compiler.token_automaton import TokenAutomaton
from gelato.guidance.emissions import create_class_emissions
from gelato.guidance.factors import get_factors
from gelato.guidance.length_model import LengthModel
from gelato.guidance.tables import ABSENT, CERTAIN, TablePool, plan_table
from pc_core import HMM


class Program:
    """One automaton with one budget, shared by the rows that have both.

    Args:
        masked: as in `Factor`.

    Raises:
        TooLarge: if its look-ahead tables are past the limit.
    """

    def __init__(self, automaton: TokenAutomaton, budget: int, masked: bool, hmm: HMM) -> None:
        self.automaton = automaton
        self.budget = budget
        self.masked = masked
        factors = get_factors(automaton, hmm.states, masked)
        self.table_specs = [plan_table(factor, hmm, budget) for factor in factors]

    @cached_property
    def lazy_product(self) -> LazyProduct:
        return LazyProduct(self.automaton)

    def advance_lazy_state(self, state: int, node: int, token: int) -> int:
        """Return `LazyProduct.advance`, or 0 if the automaton has no lazy parts."""
        return self.lazy_product.advance(state, node, token) if self.automaton.is_lazy else 0

    @cached_property
    def near_end_position(self) -> int:
        """The position from which the budget is within reach of the first factor's table."""
        factor, depths = self.table_specs[0]
        return self.budget - int((factor.distances + depths).max(where=depths > 0, initial=0))

    @property
    def first_lookahead_position(self) -> int:
        """The position before which no row reads the tables."""
        saturates = self.table_specs[0].factor.saturates and not self.automaton.has_counters
        return self.near_end_position if saturates else 0


class RaggedTable:
    """One integer matrix [rows, width, fields] for each program, with different sizes."""

    def __init__(self, matrices: Sequence[Array], device: torch.device) -> None:
        widths = np.array([matrix.shape[1] for matrix in matrices])
        sizes = widths * [len(matrix) for matrix in matrices]
        flat = np.concatenate([m.reshape(-1, m.shape[2]) for m in matrices], dtype=np.int32)
        self._values = torch.as_tensor(flat, device=device)
        columns = np.arange(widths.max()).clip(max=widths[:, None] - 1)
        self._columns = torch.as_tensor(columns + (sizes.cumsum() - sizes)[:, None], device=device)
        self._widths = torch.as_tensor(widths[:, None], device=device)

    def get_rows(self, programs: Tensor, rows: Tensor) -> Tensor:
        """Return one row of each of `programs`, padded with its last entry to the largest width."""
        indices = self._columns.index_select(0, programs)
        indices.addcmul_(rows[:, None], self._widths.index_select(0, programs))
        return embedding(indices, self._values).long()


class RaggedVector:
    """One integer array [length, fields] for each program. An index past it reads its last."""

    def __init__(self, vectors: Sequence[Array], device: torch.device) -> None:
        lengths = np.array(list(map(len, vectors)))
        self._values = torch.as_tensor(np.concatenate(vectors, dtype=np.int32), device=device)
        limits = np.column_stack([lengths.cumsum() - lengths, lengths.cumsum() - 1])
        self._limits = torch.as_tensor(limits, device=device)

    def get_entries(self, programs: Tensor, indices: Tensor) -> Tensor:
        """Return the entries at `indices` [rows, K] of each row's program."""
        starts, last = self._limits.index_select(0, programs).chunk(2, 1)
        return embedding((indices + starts).minimum(last), self._values).long()


class StateColumns(NamedTuple):
    """The attributes of automaton states, each [rows, K]; `slots` is [rows, K, factors]."""

    verdicts: Tensor
    pending_sentences: Tensor
    spells_ban: Tensor
    slots: Tensor


class PackedPrograms:
    """The tensors that a step reads. Their shapes are fixed, so a step can be replayed as a graph.

    Tokens are divided into *joint classes*, which refine every program's token classes. Each
    partial token is a joint class of its local_totals, and those come last.

    Args:
        previous: an earlier packing, whose computed tables are reused.

    Attributes:
        token_classes: the joint class of each token, [V].
        route_costs, starts_with_space: [programs, routes].
        is_initial_route: whether a token can take each route between characters.
        options: [programs, token classes, most routes].
        committed_routes: [programs, token classes].
        close_from, merges_into_eos, near_end_positions, finished_states: [programs].
    """

    def __init__(
        self, programs: Sequence[Program], hmm: HMM, previous: "PackedPrograms | None" = None
    ) -> None:
        self.programs = programs
        self._device = device = hmm.device
        automata = [program.automaton for program in programs]
        self.vocabulary = automata[0].vocabulary
        self.has_counters = any(automaton.has_counters for automaton in automata)
        self.has_lazy_parts = any(automaton.is_lazy for automaton in automata)
        self.length_model = LengthModel(automata, hmm) if self.has_counters else None
        self.end_tokens = self._to_tensor(np.array(self.vocabulary.end_tokens, int))
        self.close_from = self._to_tensor([each.close_from for each in automata])
        self.merges_into_eos = self._to_tensor([each.merges_into_eos for each in automata])
        self.near_end_positions = self._to_tensor([each.near_end_position for each in programs])
        self.finished_states = self._to_tensor([each.finished for each in automata])
        self.route_edges = RaggedTable([each.route_edges[..., None] for each in automata], device)
        edges = [np.dstack([each.edges.targets, each.edges.increments]) for each in automata]
        self.edges = RaggedTable(edges, device)
        self._pack_routes(automata)
        self._pack_distances(automata)
        self._pack_classes(automata, hmm)
        self._pack_tables(hmm, previous)

    def get_distances(self, programs: Tensor, states: Tensor, counts: Tensor) -> Tensor:
        """Return the distances of `states` [rows, K] with `counts` [rows, K, counters]."""
        if not self.has_counters:
            return self._distances.get_entries(programs, states)[..., 0]
        offsets, shifts = sum(
            vector.get_entries(programs, counts[..., index])
            for index, vector in enumerate(self._counter_offsets)
        ).unbind(-1)  # type: ignore[union-attr]
        distances = self._distances.get_entries(programs, states + offsets)[..., 0] + shifts
        return distances.clamp_(max=UNREACHABLE_DISTANCE)

    def get_state_columns(self, programs: Tensor, states: Tensor) -> StateColumns:
        """Return the attributes of `states` [rows, K]."""
        columns = self._states.get_entries(programs, states)
        return StateColumns(columns[..., 0], columns[..., 1], columns[..., 2], columns[..., 3:])

    def get_token_classes(self, programs: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return each joint class's token class, and the UTF-8 node after it, [rows, classes]."""
        whole = self._whole_classes.index_select(0, programs).masked_fill_(
            (nodes > 0)[:, None], FORBIDDEN
        )
        moves = self._node_moves.index_select(0, self._node_starts.take(programs) + nodes)
        partial, next_nodes = self._moves.get_entries(programs, moves).unbind(-1)
        return torch.cat([whole, partial], 1), torch.cat([torch.zeros_like(whole), next_nodes], 1)

    def prepare_tables(self, position: int) -> None:
        """Compute the missing tables that a row may read at `position` or earlier."""
        totals: dict[int, Tensor] = {}
        for index in [
            i for i in self._pending if self.programs[i].first_lookahead_position <= position
        ]:
            self._pending.remove(index)
            routes = self.programs[index].automaton.routes
            classes = self._to_tensor(routes.token_classes[self._class_representatives].astype(int))
            local_totals = self.emissions.totals.new_zeros(
                len(routes.options), self.emissions.totals.shape[1]
            )
            local_totals.index_add_(0, classes, self.emissions.totals)
            totals |= dict.fromkeys(self._get_table_indices(index), local_totals)
        if totals:
            self.tables.compute_tables(totals)

    def _pack_routes(self, automata: list[TokenAutomaton]) -> None:
        routes = [automaton.routes for automaton in automata]
        self.route_costs = self._stack([each.costs.astype(int) for each in routes])
        self.starts_with_space = self._stack([each.starts_with_space for each in routes])
        self.is_initial_route = self._stack(
            [each.lengths < UNREACHABLE_DISTANCE for each in routes]
        )
        self.options = self._stack([each.options for each in routes])
        self.committed_routes = self._stack([each.committed_routes for each in routes])

    def _pack_distances(self, automata: list[TokenAutomaton]) -> None:
        tables = [automaton.distances for automaton in automata]
        self._distances = RaggedVector([table.values[:, None] for table in tables], self._device)
        self._counter_offsets = [
            RaggedVector(
                [np.column_stack([t.offsets[i], t.shifts[i]]) for t in tables], self._device
            )
            for i in range(COUNTER_COUNT if self.has_counters else 0)
        ]

    def _pack_classes(self, automata: list[TokenAutomaton], hmm: HMM) -> None:
        routes = [automaton.routes for automaton in automata]
        partial_tokens = np.array([each.token for each in self.vocabulary.partial_tokens], int)
        whole_tokens = np.delete(np.arange(len(self.vocabulary)), partial_tokens)
        labellings = (each.token_classes.take(whole_tokens) for each in routes)
        whole_classes = renumber(reduce(lambda a, b: intersect_classes(a, b)[2], labellings))[1]
        first = np.empty(whole_classes.max() + 1, int)
        first[whole_classes] = np.arange(len(whole_classes))
        self._class_representatives = np.append(whole_tokens[first], partial_tokens)
        token_classes = np.empty(len(self.vocabulary), int)
        token_classes[whole_tokens] = whole_classes
        token_classes[partial_tokens] = len(first) + np.arange(len(partial_tokens))
        self.token_classes = self._to_tensor(token_classes)
        class_count = len(self._class_representatives)
        self.emissions = create_class_emissions(hmm.emission, self.token_classes, class_count)
        self._whole_classes = self._stack(
            [r.token_classes[whole_tokens[first]].astype(int) for r in routes]
        )

        decoders = list(dict.fromkeys(each.alphabet.decoder for each in routes))
        starts = np.cumsum([0, *(len(decoder.moves) for decoder in decoders)])
        self._node_starts = self._to_tensor(
            starts[[decoders.index(r.alphabet.decoder) for r in routes]]
        )
        self._node_moves = self._to_tensor(np.concatenate([decoder.moves for decoder in decoders]))
        moves = [np.column_stack([r.move_classes, r.alphabet.decoder.move_nodes]) for r in routes]
        self._moves = RaggedVector(moves, self._device)

    def _get_table_indices(self, program_index: int) -> range:
        return range(*self._table_starts[program_index : program_index + 2])

    def _pack_tables(self, hmm: HMM, previous: "PackedPrograms | None") -> None:
        self._table_starts = np.cumsum([0, *(len(each.table_specs) for each in self.programs)])
        self.tables = TablePool([spec for each in self.programs for spec in each.table_specs], hmm)
        self._pending = list(range(len(self.programs)))
        for source, program in enumerate(previous.programs if previous else ()):
            if previous and program in self.programs and source not in previous._pending:
                self._pending.remove(index := self.programs.index(program))
                for pair in zip(
                    self._get_table_indices(index), previous._get_table_indices(source), strict=True
                ):
                    self.tables.copy_table(pair[0], previous.tables, pair[1])
        # For each program and factor, the slot of each of the factor's states.
        self.factor_slots = [
            [
                self.tables.get_slots(table)[spec.factor.state_map]
                for table, spec in zip(
                    self._get_table_indices(index), program.table_specs, strict=True
                )
            ]
            for index, program in enumerate(self.programs)
        ]
        self.state_slots = list(map(self._find_state_slots, range(len(self.programs))))
        automata = (program.automaton for program in self.programs)
        columns = [
            np.column_stack([each.verdicts, each.pending_sentences, each.spells_ban, slots])
            for each, slots in zip(automata, self.state_slots, strict=True)
        ]
        self._states = RaggedVector(columns, self._device)

    def _find_state_slots(self, index: int) -> Array:
        """Return the slots [states, factors] of a program's states, padded with CERTAIN."""
        automaton = self.programs[index].automaton
        slots = np.full((automaton.dead + 1, int(np.diff(self._table_starts).max())), CERTAIN)
        for column, states in enumerate(automaton.factor_states.T):
            slots[: automaton.finished, column] = self.factor_slots[index][column][states]
        slots[automaton.dead, 0] = ABSENT
        return slots

    def _stack(self, arrays: list[Array]) -> Tensor:
        """Stack arrays of different shapes, each padded with its last entries."""
        shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
        padded = []
        for array in arrays:
            pairs = zip(shape, array.shape, strict=True)
            padded.append(
                array[np.ix_(*(np.arange(full).clip(max=size - 1) for full, size in pairs))]
            )
        return self._to_tensor(np.stack(padded))

    def _to_tensor(self, values: Array | list[int] | list[bool]) -> Tensor:
        return torch.as_tensor(np.asarray(values), device=self._device)
