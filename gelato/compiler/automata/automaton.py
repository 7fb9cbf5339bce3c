"""Deterministic automata over classes of text pieces, and their minimization."""

from dataclasses import dataclass, replace

import numpy as np

from gelato.arrays import Array, find_distinct_rows, intersect_classes, renumber
from gelato.limits import MAX_TRANSITIONS, check_size

# What it means for the text to end in a state. MAY_CLOSE and CLOSE accept, and mark a natural end:
# there, a token that would be rejected counts as the end token. No whitespace may follow CLOSE.
REJECT, ACCEPT, MAY_CLOSE, CLOSE = range(4)

# A chain of n states takes n rounds to minimize; past this many cells in all, it is left as it is.
_MAX_REFINED_CELLS = 10 * MAX_TRANSITIONS
_OVERHEAD_CELLS_PER_ROW = 50


@dataclass(frozen=True, eq=False)
class Automaton:
    """Starts in state 0, and moves on a piece to `table[state, classes[piece]]`.

    Attributes:
        table: [states, classes].
        verdicts: [states].
        classes: [pieces].
        clusters: [states]. The look-ahead may treat the states of one cluster as one.
        ranks: [states]. A cluster's state of lowest rank represents it.
    """

    table: Array
    verdicts: Array
    classes: Array
    clusters: Array
    ranks: Array

    @classmethod
    def create(cls, table: Array, verdicts: Array, classes: Array) -> "Automaton":
        """Return an automaton in which each state is a cluster of its own."""
        return cls(table, verdicts, classes, np.arange(len(table)), np.zeros(len(table), int))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def cluster_count(self) -> int:
        return len(np.unique(self.clusters))

    def minimize(self) -> "Automaton":
        """Return the equivalent automaton with the fewest states and classes."""
        reachable = self._drop_unreachable()
        blocks = find_equivalent_states(reachable.table, reachable.verdicts)[1]
        return reachable.merge_states(blocks).merge_classes()

    def trim(self) -> "Automaton":
        """Return the equivalent automaton with the fewest classes and no unreachable state."""
        return self._drop_unreachable().merge_classes()

    def merge_states(self, blocks: Array) -> "Automaton":
        """Return the quotient in which state i becomes `blocks[i]`, numbered from 0 without gaps.

        Each block takes the transitions of its state of lowest rank.
        """
        order = np.lexsort([self.ranks, blocks])
        representatives = order[np.flatnonzero(np.diff(blocks[order], prepend=-1))]
        return self._select_states(representatives, blocks)

    def merge_classes(self) -> "Automaton":
        """Return the same automaton without duplicate columns."""
        columns, merged = find_distinct_rows(self.table.T)
        return replace(self, table=self.table[:, columns], classes=merged.take(self.classes))

    def refine_classes(self, classes: Array) -> "Automaton":
        """Return the same automaton over `classes` [pieces], which refine its own."""
        columns = np.zeros(classes.max() + 1, int)
        columns[classes] = self.classes
        check_size(len(self), len(columns))
        return replace(self, table=self.table[:, columns], classes=classes)

    def close_everywhere(self) -> "Automaton":
        """Return the same automaton with the verdict CLOSE in every accepting state."""
        return replace(self, verdicts=np.where(self.verdicts == REJECT, REJECT, CLOSE))

    def forbid_space_after_close(self, starts_with_space: Array) -> "Automaton":
        """Return the automaton in which no piece that `starts_with_space` follows CLOSE."""
        if not (self.verdicts == CLOSE).any():
            return self
        columns, is_space, classes = intersect_classes(self.classes, starts_with_space)
        table = np.pad(self.table[:, columns], ((0, 1), (0, 0)), constant_values=len(self))
        table[np.ix_(np.flatnonzero(self.verdicts == CLOSE), np.flatnonzero(is_space))] = len(self)
        clusters = np.append(self.clusters, self.clusters.max() + 1)
        verdicts = np.append(self.verdicts, REJECT)
        return Automaton(table, verdicts, classes, clusters, np.append(self.ranks, 0)).minimize()

    def find_sinks(self) -> Array:
        """Return whether each state leads only to itself."""
        sinks: Array = (self.table == np.arange(len(self))[:, None]).all(1)
        return sinks

    def _drop_unreachable(self) -> "Automaton":
        is_reached = np.zeros(len(self), bool)
        frontier = np.zeros(1, np.int64)
        while len(frontier):
            is_reached[frontier] = True
            targets = self.table[frontier].ravel()
            frontier = np.unique(targets[~is_reached[targets]])
        numbers = is_reached.cumsum(dtype=np.int32) - 1
        return self._select_states(np.flatnonzero(is_reached), numbers)

    def _select_states(self, states: Array, numbers: Array) -> "Automaton":
        table = numbers.astype(np.int32, copy=False)[self.table[states]]
        clusters = renumber(self.clusters[states])[1]
        return Automaton(table, self.verdicts[states], self.classes, clusters, self.ranks[states])


def find_equivalent_states(table: Array, verdicts: Array) -> tuple[Array, Array]:
    """Return the first state of each block of equivalent ones, and each state's block (Moore)."""
    first, blocks = find_distinct_rows(verdicts[:, None])
    for _ in range(_MAX_REFINED_CELLS // (table.size + _OVERHEAD_CELLS_PER_ROW * len(table))):
        block_count = len(first)
        first, blocks = find_distinct_rows(np.column_stack([blocks, blocks[table]]))
        if len(first) == block_count:
            return first, blocks
    return np.arange(len(table)), np.arange(len(table), dtype=np.int32)
